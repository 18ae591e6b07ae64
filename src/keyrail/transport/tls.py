"""Build the TLS context that a URL's `ssl_` options describe."""

import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from keyrail.errors import ConfigError


def create_tls_context(options: Mapping[str, str]) -> ssl.SSLContext:
    """Return a context that verifies the certificate and host name, unless `options` opt out."""
    with _report_errors(options, "ssl_ca_certs", "ssl_ca_path", "ssl_ca_data"):
        context = ssl.create_default_context(
            cafile=options.get("ssl_ca_certs"),
            capath=options.get("ssl_ca_path"),
            cadata=options.get("ssl_ca_data"),
        )
    if options.keys() & {"ssl_certfile", "ssl_keyfile"}:
        with _report_errors(options, "ssl_certfile", "ssl_keyfile", "ssl_password"):
            # With a password of None, OpenSSL would prompt on the terminal for an encrypted key.
            context.load_cert_chain(
                options.get("ssl_certfile", ""),
                options.get("ssl_keyfile"),
                options.get("ssl_password", ""),
            )
    # For a client, OpenSSL treats "optional" as "required".
    if options.get("ssl_cert_reqs") == "none":
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif options.get("ssl_check_hostname") == "false":
        context.check_hostname = False
    context.verify_flags |= _parse_verify_flags(options, "ssl_include_verify_flags")
    context.verify_flags &= ~_parse_verify_flags(options, "ssl_exclude_verify_flags")
    if version := options.get("ssl_min_version"):
        if int(version) not in list(ssl.TLSVersion):
            raise ConfigError(
                f"ssl_min_version must be 771 for TLS 1.2 or 772 for TLS 1.3, not {version}"
            )
        context.minimum_version = ssl.TLSVersion(int(version))
    if ciphers := options.get("ssl_ciphers"):
        with _report_errors(options, "ssl_ciphers"):
            context.set_ciphers(ciphers)
    return context


def _parse_verify_flags(options: Mapping[str, str], option_name: str) -> int:
    known_flags, flags = ssl.VerifyFlags.__members__, 0
    flag_names = options.get(option_name, "").strip("[]").replace(",", " ").split()
    for index, name in enumerate(flag_names):
        if name not in known_flags:
            raise ConfigError(
                f"{option_name} must contain only flags from {', '.join(known_flags)}"
                f" (the flag at index {index} is unknown)"
            )
        flags |= known_flags[name].value
    return flags


@contextmanager
def _report_errors(options: Mapping[str, str], *option_names: str) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        names = ", ".join(name for name in option_names if name in options)
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot load {names}: {cause}") from None
