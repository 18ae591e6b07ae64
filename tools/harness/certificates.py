"""Temporary certificate authorities and server certificates for TLS tests."""

import datetime
import ipaddress
from pathlib import Path
from typing import NamedTuple

import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from harness.servers import HOST


class Certificate(NamedTuple):
    ca_file: Path
    """The CA certificate, which clients trust."""
    pem_file: Path
    """The server's private key and certificate chain."""

    def get_server_options(self, port: int) -> list[str]:
        """Return the options of a real server that serves TLS on `port` without client auth."""
        files = ["--tls-cert-file", self.pem_file, "--tls-key-file", self.pem_file]
        files += ["--tls-ca-cert-file", self.ca_file]
        return ["--tls-port", str(port), "--tls-auth-clients", "no", *map(str, files)]


def create_certificate(directory: str | Path, hostname: str = HOST) -> Certificate:
    """Write a new CA, and a server certificate that is valid for `hostname`, to `directory`."""
    issuer, files = (
        trustme.CA(),
        Certificate(Path(directory, "ca.pem"), Path(directory, "server.pem")),
    )
    issuer.cert_pem.write_to_path(files.ca_file)
    issuer.issue_cert(hostname).private_key_and_cert_chain_pem.write_to_path(files.pem_file)
    return files


def create_legacy_certificate(directory: str | Path) -> Certificate:
    """Write a certificate without the Authority Key Identifier that strict verification needs."""
    issuer = trustme.CA()
    issuer_name = x509.load_pem_x509_certificate(issuer.cert_pem.bytes()).subject
    issuer_key = serialization.load_pem_private_key(issuer.private_key_pem.bytes(), None)
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={HOST}"))
        .issuer_name(issuer_name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=1))
        .add_extension(names, critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    files = Certificate(Path(directory, "ca.pem"), Path(directory, "server.pem"))
    issuer.cert_pem.write_to_path(files.ca_file)
    files.pem_file.write_bytes(key_pem + certificate.public_bytes(pem))
    return files


def create_self_signed_certificate(directory: str | Path) -> Certificate:
    """Write a self-signed certificate that has no subject alternative name."""
    issuer = trustme.CA()
    files = Certificate(Path(directory, "ca.pem"), Path(directory, "server.pem"))
    issuer.cert_pem.write_to_path(files.ca_file)
    files.pem_file.write_bytes(issuer.private_key_pem.bytes() + issuer.cert_pem.bytes())
    return files
