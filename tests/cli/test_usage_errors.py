"""A mistyped command or option is named in its error, and anything that may be secret is not."""

import os

import cyclopts
import pytest

import keyrail
from keyrail.adapter import Adapter
from keyrail.cli import app
from keyrail.cli.serve import _parse_settings
from keyrail.cli.usage_errors import describe_usage_error


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("bogus", 'Unknown command "bogus". Available commands: acl, call,'),
        ("server", 'Unknown command "server". Did you mean "serve"?'),
        ("redis://:hunter@host", 'Unknown command "...".'),
        ("--redis-password=hunter call ping", "Put the command before its options."),
        ("serve --prot 1", "Unknown option: --prot. Did you mean --port?"),
        ("serve -p 1", "Unknown option: -p."),
        ("serve -phunter", "Unknown option."),
        ("serve --port 80x", '--port: unable to convert "80x"'),
        ("serve --port hunter", '--port: unable to convert "..."'),
        ("serve --max-memory-policy allkeys-lfu", 'Invalid value "allkeys-lfu"'),
        ("run a --enable-adapter redis --enable-adapter=a:hunter", 'Choose from: "redis"'),
        ("run a --max-steps -1", 'Invalid value "-1" for --max-steps'),
        ("copy --source a redis://:hunter@host", 'Cannot specify token "..."'),
        ("acl", 'Command "acl" parameter --namespace'),
    ],
)
def test_parse_error_names_the_mistake(command_line, expected):
    with pytest.raises(cyclopts.CycloptsError) as caught:
        app.parse_args(command_line.split(), print_error=False, exit_on_error=False, verbose=False)
    message = describe_usage_error(caught.value)
    assert expected in message
    assert "hunter" not in message


@pytest.mark.parametrize(
    ("name", "expected"), [("bogus", "'bogus'"), ("AUTH hunter", "str of length 11")]
)
@pytest.mark.parametrize(
    "use_name",
    [
        lambda name: keyrail.connect("memory://").raw(name),
        lambda name: keyrail.permit(name, reason="test", ttl=1),
        lambda name: Adapter("memory://").call(name),
        lambda name: Adapter("memory://").call("get", {"key": "k", name: 1}),
        lambda name: Adapter("memory://").call("scan", {"type": name}),
        lambda name: Adapter("memory://", deny_verbs=[name]),
        lambda name: _parse_settings(f"{name}=hunter"),
    ],
)
def test_unknown_name_is_repeated_only_if_it_has_the_form_of_a_name(use_name, name, expected):
    with pytest.raises((keyrail.Error, SystemExit)) as caught:
        use_name(name)
    assert f"(got {expected})" in str(caught.value)
    assert "hunter" not in str(caught.value)


def test_key_passed_as_a_parameter_name_is_not_repeated():
    with pytest.raises(keyrail.ArgumentError, match="Usage: set key value") as caught:
        Adapter("memory://").call("set", {"session_hunter": "value"})
    assert "hunter" not in str(caught.value)


def test_missing_url_error_names_the_flags(monkeypatch, capsys):
    for name in [name for name in os.environ if name.startswith(("AINL_", "KEYRAIL_URL"))]:
        monkeypatch.delenv(name)
    with pytest.raises(SystemExit):
        app(["call", "ping"])
    assert "--redis-url and --redis-host are not set" in capsys.readouterr().err
