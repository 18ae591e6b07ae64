import json
from importlib.resources import files

import pytest

import keyrail
from harness.servers import HOST, create_real_server
from keyrail.adapter import MANIFEST, Adapter
from keyrail.adapter.profiles import IS_ADAPTER_ALLOWED_BY_PROFILE
from keyrail.adapter.settings import resolve_server_url
from keyrail.client import parse_url


@pytest.fixture
def set_environment(monkeypatch):
    def set_environment(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name if "_" in name else f"AINL_REDIS_{name}", value)

    return set_environment


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({"URL": "redis://e:1/2"}, {}, "redis://e:1/2"),
        ({"URL": "redis://e:1/2", "HOST": "x", "PORT": "bad"}, {}, "redis://e:1/2"),
        ({"HOST": "e", "PORT": " 1\r", "DB": "2", "SSL": "YES"}, {}, "rediss://e:1/2"),
        ({"HOST": "e", "URL": " ", "PORT": "", "SSL": "Off"}, {}, "redis://e:6379/0"),
        ({"HOST": "::1", "USER": "u", "PASSWORD": " a/#@\r"}, {}, "redis://u:%20a%2F%23%40@[::1]"),
        ({"KEYRAIL_URL": "memory://m"}, {}, "memory://m"),
        ({"KEYRAIL_URL": "memory://m", "URL": "redis://e"}, {}, "redis://e"),
        ({"KEYRAIL_URL": "memory://m", "PORT": "1"}, {}, "redis://127.0.0.1:1"),
        ({"KEYRAIL_URL": "redis://k", "PASSWORD": "p"}, {}, "redis://:p@k"),
        ({"URL": "redis://e", "PASSWORD": "p"}, {"url": "redis://f", "db": 3}, "redis://f"),
        ({"URL": "redis://:p@e:1/2"}, {"host": "f"}, "redis://f"),
        ({"URL": "rediss://u:p@e:1/2"}, {"db": 0, "port": 5}, "rediss://u:p@e:5/0"),
        ({"HOST": "e", "DB": "2", "SSL": "1"}, {"host": "f", "ssl": False}, "redis://f/2"),
        ({"URL": "unix:///a%20b?db=1"}, {"db": 2}, "unix:///a%20b?db=2"),
        ({"URL": "redis+cluster://a,b"}, {"password": "p"}, "redis+cluster://:p@a,b"),
        (
            {"URL": "redis+sentinel://a,b/m/1?sentinel_password=%26"},
            {"db": 2},
            "redis+sentinel://a,b/m/2?sentinel_password=%26",
        ),
    ],
)
def test_url_is_resolved_from_arguments_then_ainl_variables_then_keyrail_url(
    set_environment, variables, options, expected
):
    set_environment(variables)
    assert parse_url(resolve_server_url(options.pop("url", None), options)) == parse_url(expected)


@pytest.mark.parametrize(
    ("variables", "options", "expected_message"),
    [
        ({}, {}, "url and host are not set"),
        ({"URL": "memory://"}, {"url": ""}, "set KEYRAIL_URL"),
        ({"HOST": "e", "SSL": "ture"}, {}, "AINL_REDIS_SSL"),
        ({"HOST": "e", "PORT": "tcp://e:1"}, {}, "AINL_REDIS_PORT"),
        ({"HOST": '"e"'}, {}, "AINL_REDIS_HOST starts with a quotation mark"),
        ({"USER": "'ann'"}, {}, "AINL_REDIS_USER starts with a quotation mark"),
        ({"URL": "localhost:6379"}, {}, "AINL_REDIS_URL: .* scheme"),
        ({"HOST": "e:6379"}, {}, "must be a hostname or an IP address"),
        ({"URL": "redis+cluster://a"}, {"port": 1}, "does not apply"),
        ({}, {"host": "e", "port": 0}, "port"),
        ({}, {"url": "memory://", "allow_prefixes": ["a:", ""]}, "empty prefix"),
        ({}, {"url": "memory://", "allow_prefixes": " "}, "empty prefix"),
        ({}, {"url": "memory://", "allow_prefixes": []}, "one or more"),
        ({}, {"url": "memory://", "allow_write": "false"}, "True or False"),
        ({}, {"url": "memory://", "allow_prefix": "a:"}, "no setting named allow_prefix"),
        ({}, {"url": "memory://", "security_profile": "sandbox"}, "unknown security profile"),
    ],
)
def test_invalid_settings_raise_config_error(set_environment, variables, options, expected_message):
    set_environment(variables)
    with pytest.raises(keyrail.ConfigError, match=expected_message):
        Adapter(**options)


@pytest.mark.parametrize("prefix", ["app:*", "app:\r", " app:"])
def test_prefix_with_wildcard_or_whitespace_prints_warning(cli, prefix):
    result = cli("call", "get", "app:k", "--redis-url", "memory://", "--redis-allow-prefix", prefix)
    assert (result.status, f"{prefix!r} is matched exactly" in result.stderr) == (3, True)


def test_flag_default_does_not_override_environment_variable(cli, set_environment):
    with create_real_server("--requirepass", "p@ss word") as server:
        port = str(server.port)
        set_environment({"HOST": HOST, "PORT": port, "DB": "3", "PASSWORD": "p@ss word"})
        assert cli("call", "set", "k", "v", "--redis-allow-write").status == 0
        assert list(cli("call", "info", "keyspace").json) == ["db3"]
        assert cli("call", "get", "k", "--redis-db", "0").json is None
        auth_failure = cli("call", "ping", "--redis-password", "-hunter2")
    assert auth_failure.json["error"]["code"] == "AUTH_FAILED"
    assert "hunter2" not in auth_failure.stdout + auth_failure.stderr


def test_security_profile_allows_or_forbids_adapter(monkeypatch):
    assert Adapter("memory://", security_profile="sandbox_network_restricted").call("ping")
    monkeypatch.setenv("AINL_SECURITY_PROFILE", "sandbox_compute_and_store")
    with pytest.raises(keyrail.PolicyError, match="forbidden"):
        Adapter("memory://")


def test_manifest_and_profiles_match_ainl_definitions():
    def load_ainl_file(name):
        return json.loads((files("tooling") / name).read_text(encoding="utf-8"))

    ainl_manifest = load_ainl_file("adapter_manifest.json")["adapters"]["redis"]
    assert dict(MANIFEST) == {name: ainl_manifest.get(name, "redis") for name in MANIFEST}
    for name, profile in load_ainl_file("security_profiles.json")["profiles"].items():
        allowlist = profile["adapter_allowlist"]
        assert IS_ADAPTER_ALLOWED_BY_PROFILE[name] == (
            allowlist == "operator_defined" or "redis" in allowlist
        )
