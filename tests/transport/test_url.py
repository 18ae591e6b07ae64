import traceback

import pytest
import redis

import keyrail
from keyrail.client import create_core
from keyrail.transport.url import Address, parse_url


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("redis://h", {"addresses": (Address("h", 6379),), "db": 0, "tls": False}),
        (" REDIS://h:7000/3/\r\n", {"addresses": (Address("h", 7000),), "db": 3}),
        ("valkeys://[::1]:1?db=2", {"addresses": (Address("::1", 1),), "db": 2, "tls": True}),
        ("redis://:a%2Fb%23c+d@h/2", {"password": "a/b#c+d", "username": "", "db": 2}),
        ("redis://ann:p@ss:w@h", {"username": "ann", "password": "p@ss:w"}),
        ("unix://:pw@/run/r.sock?db=1", {"addresses": (Address("/run/r.sock", 0, "unix"),)}),
        ("memory://", {"addresses": (Address("", 0, "memory"),)}),
        ("redis+sentinel://a,b:1/main/2", {"topology": "sentinel", "service": "main", "db": 2}),
        ("rediss+cluster://a:1,b:2", {"topology": "cluster", "tls": True}),
        ("redis://", {"addresses": (Address("localhost", 6379),)}),
        ("redis://:pw@:7000/1", {"addresses": (Address("localhost", 7000),), "password": "pw"}),
        ("redis://?host=h&port=1", {"addresses": (Address("h", 1),), "options": {}}),
        ("redis://h?username=ann&password=p@ss", {"username": "ann", "password": "p@ss"}),
        ("redis://:first@h?password=second", {"password": "first", "options": {}}),
        ("rediss://h?ssl_cert_reqs=CERT_NONE", {"options": {"ssl_cert_reqs": "none"}}),
        ("redis://h?confirm_writes=no&confirm_writes=0", {"options": {"confirm_writes": "false"}}),
        ("rediss://h?ssl_cert_reqs=&ssl_validate_ocsp=False&encoding=UTF8", {"options": {}}),
        (
            "redis+socket:///run/r.sock?virtual_host=3",
            {"addresses": (Address("/run/r.sock", 0, "unix"),), "db": 3},
        ),
        (
            "sentinel://:pw@a:1/2;sentinel://:pw@b/2?master_name=main",
            {
                "topology": "sentinel",
                "addresses": (Address("a", 1), Address("b", 26379)),
                "service": "main",
                "db": 2,
                "password": "pw",
            },
        ),
    ],
)
def test_valid_url_is_parsed(text, expected):
    target = parse_url(text)
    assert {name: getattr(target, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "KEYRAIL_URL"),
        ("localhost:6379", "scheme"),
        ('"redis://:hunter2@h"', "quotation mark"),
        ("\ufeffredis://:hunter2@h", "byte order mark"),
        ("http://:hunter2@h", "scheme"),
        ("redis://:hunter2#x@h", "percent-encode"),
        ("redis://:hunter2/x@h", "percent-encode"),
        ("redis://:x?hunter2@h", "percent-encode"),
        ("redis+cluster://:hunter2@a,,b", "host"),
        ("redis://user:hunter2", "host"),
        ("redis://:hunter2@h:99999", "port"),
        ("redis://:hunter2@h/one", "number"),
        ("redis://h/1?db=2", "two different"),
        ("redis://a,b", "several hosts"),
        ("redis://h?ssl_cert_reqs=none", "rediss://"),
        ("redis://h?pasword=hunter2", "unknown URL option 'pasword'"),
        ("redis://h?socket_timout=", "unknown URL option 'socket_timout'"),
        ("redis://h?socket_timeout=hunter2", "socket_timeout must be a number of seconds"),
        ("redis://h?socket_timeout=0", "greater than 0"),
        ("redis://h?timeout=1e9", "timeout must be more than 0 and at most"),
        ("redis://h?max_connections=-1", "max_connections must be"),
        ("redis://h?confirm_writes=flase", "confirm_writes must be true or false"),
        ("redis://h?read_from=slave", "primary or replica"),
        ("redis://h?encoding=latin-1", "keyrail.Codec"),
        ("redis://h?credential_provider=app.Provider", "credentials argument"),
        ("redis://h?sentinel_password=hunter2", "requires a redis.sentinel://"),
        ("redis://:hunter2@a/0;redis://:hunter2@b/0", "list of URLs"),
        ("sentinel://:hunter2@a/0;sentinel://b/0", "master_name"),
        ("sentinel://:hunter2@a;sentinel://:other@b?master_name=m", "different credentials"),
        ("sentinel://a/1;sentinel://b/2?master_name=m", "virtual_host twice"),
        ("sentinel://a?master_name=m;rediss://:hunter2@b", "each URL in the list"),
        ("redis+sentinel://a/0?master_name=m", "two different services"),
        ("rediss://h?ssl_cert_reqs=required&ssl_cert_reqs=none", "ssl_cert_reqs twice"),
        ("redis://h?password=hunter2&password=other", "password twice"),
        ("rediss://h?ssl_server_hostname=.example.com", "must be a host name"),
        ("rediss://h?ssl_server_hostname=example.com:6380", "must be a host name"),
        ("rediss://h?ssl_cert_reqs=false", "required, optional or none"),
        ("rediss://h?ssl_validate_ocsp=true", "does not support OCSP"),
        ("rediss://h?ssl_exclude_verify_flags=STRICT", "VERIFY_X509_STRICT"),
        ("rediss://h?ssl_min_version=12", "771 for TLS 1.2"),
        ("rediss://h?ssl_ciphers=hunter2", "cannot load ssl_ciphers"),
        ("rediss://h?ssl_ca_data=hunter2", "cannot load ssl_ca_data"),
        ("redis://h?ssl_ca_certs=/ca.pem", "rediss://"),
        ("rediss://h?ssl_ca_certs=/no/such/file", "cannot load ssl_ca_certs"),
        ("redis://h?protocol=4", "2 or 3"),
        ("redis://h?client_name=a%20b", "no spaces"),
        ("redis+sentinel://a", "service"),
        ("unix://run/r.sock", "absolute"),
    ],
)
def test_invalid_url_raises_config_error_without_password(text, expected_message):
    with pytest.raises(keyrail.ConfigError, match=expected_message) as error_info:
        keyrail.connect(text)
    assert error_info.value.outcome == "not_run"
    assert "hunter2" not in "".join(traceback.format_exception(error_info.value))


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"timeout": invalid_value}
            for invalid_value in (0, -1, None, "2", True, float("inf"), float("nan"))
        ),
        *({"namespace": invalid_value} for invalid_value in ("", "{app}", 7)),
        *({"policy": invalid_value} for invalid_value in ({"allow_write": False}, {}, False)),
        {"limits": 0},
        {"read_from": "slave"},
        {"credentials": ("user", "password")},
        {"decode_responses": True},
    ],
)
@pytest.mark.parametrize("create_client", [keyrail.connect, keyrail.connect_async])
def test_invalid_option_raises_config_error_at_construction(create_client, options):
    with pytest.raises(keyrail.ConfigError, match=next(iter(options))):
        create_client("memory://", **options)


def get_settings(url, **options):
    return create_core(url, options, asynchronous=False).router.settings


def test_url_options_are_applied_unless_an_argument_overrides_them():
    url = "redis+cluster://h?socket_timeout=5&max_connections=7&confirm_writes=False"
    settings = get_settings(f"{url}&read_from=replica")
    assert (settings.timeout, settings.limits.regular, settings.limits.blocking) == (5, 7, 7)
    assert (settings.confirm_writes, settings.read_from) == (False, "replica")
    arguments = {"timeout": 1, "limits": keyrail.Limits(), "confirm_writes": True}
    settings = get_settings(f"{url}&read_from=replica", read_from="primary", **arguments)
    assert {name: getattr(settings, name) for name in arguments} == arguments
    assert settings.read_from == "primary"


def test_every_option_that_redis_py_parses_is_accepted():
    special_values = {
        "protocol": "2",
        "ssl_min_version": "772",
        "retry_on_error": "TimeoutError",
        "ssl_include_verify_flags": "VERIFY_X509_PARTIAL_CHAIN",
        "ssl_exclude_verify_flags": "[VERIFY_X509_STRICT,VERIFY_CRL_CHECK_LEAF]",
    }
    query = "&".join(
        f"{name}={special_values.get(name, 'no' if parse is redis.connection.to_bool else 1)}"
        for name, parse in redis.connection.URL_QUERY_ARGUMENT_PARSERS.items()
    )
    url = f"rediss://h?{query}"
    settings, expected = get_settings(url), redis.connection.parse_url(url)
    assert (settings.target.db, settings.timeout) == (expected["db"], expected["socket_timeout"])
    assert settings.tls.minimum_version == expected["ssl_min_version"]
    assert settings.tls.verify_flags & expected["ssl_include_verify_flags"][0]


def test_ssl_context_is_validated_at_construction():
    with pytest.raises(keyrail.ConfigError, match="ssl_context must be"):
        keyrail.connect("rediss://127.0.0.1", ssl_context=True)


def test_environment_url_is_used_only_when_url_is_none(monkeypatch):
    monkeypatch.setenv("KEYRAIL_URL", "memory://named")
    assert str(parse_url(None)) == "memory://named"
    with pytest.raises(keyrail.ConfigError):
        parse_url("")
    monkeypatch.setenv("KEYRAIL_URL", "'memory://'")
    with pytest.raises(keyrail.ConfigError, match="KEYRAIL_URL: the URL starts with a quotation"):
        keyrail.connect()
    monkeypatch.delenv("KEYRAIL_URL")
    with pytest.raises(keyrail.ConfigError, match="url is not set"):
        keyrail.connect()


@pytest.mark.parametrize(
    ("redis_py_usage", "expected_message"),
    [
        (lambda: keyrail.connect(host="h", port=6379), "no option host: use the URL"),
        (lambda: keyrail.Redis, r"use keyrail.connect\(url\)"),
        (lambda: keyrail.connect("memory://").batch().execute, "`with` block"),
        (lambda: keyrail.connect_async("memory://").close, "aclose"),
    ],
)
def test_redis_py_usage_raises_error_with_migration_hint(redis_py_usage, expected_message):
    with pytest.raises((keyrail.ConfigError, AttributeError), match=expected_message):
        redis_py_usage()
