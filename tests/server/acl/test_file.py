"""`--acl-file`, ACL LOAD and ACL SAVE."""

import hashlib
import json
import stat
import subprocess
import sys

import pytest

import keyrail
from harness import servers
from harness.differential import SocketClient, TaggedReply
from harness.engines import EngineDriver
from keyrail.server.acl import table
from keyrail.server.settings import ServerSettings

OK = TaggedReply("+", b"OK")


@pytest.fixture
def acl_file(tmp_path):
    path = tmp_path / "users.acl"
    path.write_text("user ann on >secret ~a +get\n")
    return path


def test_accounts_from_keyrail_acl_load_and_confine_the_client(acl_file, tmp_path):
    passwords_file = tmp_path / "passwords.json"
    command = [
        sys.executable,
        "-m",
        "keyrail",
        "acl",
        "--namespace",
        "shop",
        "--capability",
        "JSON",
    ]
    acl_file.write_bytes(subprocess.check_output([*command, "--passwords", passwords_file]))
    passwords = json.loads(passwords_file.read_text())
    with servers.create_keyrail_server("--acl-file", str(acl_file)) as server:
        assert SocketClient(server.port)("PING").value.startswith(b"NOAUTH")
        url = server.url.replace("//", f"//shop-advanced:{passwords['shop-advanced']}@")
        with keyrail.connect(url, namespace="shop", timeout=10) as db:
            db.hset("cart", "apple", "1")
            with db.lock("job", ttl=10):
                assert db.hget("cart", "apple") == "1"
        with (
            keyrail.connect(url, namespace="other", timeout=10) as db,
            pytest.raises(keyrail.Error, match="NOPERM") as error_info,
        ):
            db.set("key", "value")
        assert error_info.value.outcome == "not_run"


def test_file_may_have_a_bom_crlf_tabs_blank_lines_and_comments(acl_file):
    acl_file.write_bytes("\ufeff# Users\r\n\r\n  user\tann  on >sécret ~a (+get ~b) \r\n".encode())
    client = EngineDriver(ServerSettings(acl_file=acl_file)).connect()
    assert (client("AUTH ann sécret"), client("GET b")) == (OK, None)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"\nusr bob on", "line 2: expected `user NAME RULE...`"),
        ("user bob on".encode("utf-16"), "line 1: expected `user NAME RULE...`, in UTF-8"),
        (b"user bob\nuser bob", "line 2: Duplicate user 'bob'"),
        (b"user bob on +gett", "line 1, rule 2 '+gett': Unknown command"),
        (b"user bob on > hunter2", "line 1, rule 3: Syntax error"),
        (b"user bob #hunter2", "line 1, rule 1: The password hash must be"),
        (b"user bob (+get >hunter2", "line 1, rule 1: Unmatched parenthesis"),
        (b"#" * 101, "has 101 bytes, and the limit is 100"),
    ],
)
def test_invalid_file_names_the_cause_and_changes_nothing(
    acl_file, monkeypatch, content, expected_message
):
    monkeypatch.setattr(table, "MAX_FILE_BYTES", 100)
    client = EngineDriver(ServerSettings(acl_file=acl_file)).connect()
    lines = client("ACL LIST")
    acl_file.write_bytes(content)
    message = client("ACL LOAD").value.decode()
    assert expected_message in message
    assert "hunter2" not in message
    assert client("ACL LIST") == lines


def test_load_updates_open_connections(acl_file):
    acl_file.write_text("user ann on nopass ~a +get\nuser bob on nopass\n")
    driver = EngineDriver(ServerSettings(acl_file=acl_file))
    admin, ann, bob = (driver.connect() for _ in range(3))
    assert (ann("AUTH ann x"), bob("AUTH bob x")) == (OK, OK)
    acl_file.write_text("user ann on nopass ~b +get\n")
    assert admin("ACL LOAD") == OK
    assert (ann("GET a").value[:6], ann("GET b"), bob.session.closed) == (b"NOPERM", None, True)


def test_saved_file_keeps_its_mode_and_loads_here_and_in_redis(acl_file):
    acl_file.chmod(0o640)
    client = EngineDriver(ServerSettings(acl_file=acl_file)).connect()
    client("ACL", "SETUSER", "bob", "on", ">x", b"%R~\xff*", "&c", "+select|1", "(+@hash ~h)")
    assert client("ACL SAVE") == OK
    assert stat.S_IMODE(acl_file.stat().st_mode) == 0o640
    assert list(acl_file.parent.iterdir()) == [acl_file]
    lines = client("ACL LIST")
    assert EngineDriver(ServerSettings(acl_file=acl_file)).connect()("ACL LIST") == lines
    with servers.create_real_server("--aclfile", str(acl_file)) as server:
        assert SocketClient(server.port)("ACL LIST") == lines


def test_save_keeps_the_old_file_if_the_new_one_would_not_load(acl_file):
    content = acl_file.read_bytes()
    client = EngineDriver(ServerSettings(acl_file=acl_file)).connect()
    assert client("ACL", "SETUSER", "bob", "(~a) +get)") == OK
    assert client("ACL SAVE").marker == "-"
    assert acl_file.read_bytes() == content


def test_password_option_protects_a_default_user_that_the_file_omits(acl_file):
    driver = EngineDriver(ServerSettings(requirepass=b"first", acl_file=acl_file))
    client = driver.connect()
    assert [client(request) for request in ("AUTH first", "ACL LOAD", "ACL SAVE")] == [OK] * 3
    assert driver.connect()("PING").value.startswith(b"NOAUTH")

    client = EngineDriver(ServerSettings(requirepass=b"second", acl_file=acl_file)).connect()
    assert client("AUTH first").value.startswith(b"WRONGPASS")
    assert client("AUTH second") == OK


@pytest.mark.parametrize("option", [{"requirepass": b"secret"}, {"requires_password": True}])
def test_file_cannot_open_a_server_that_needs_a_password(acl_file, option):
    acl_file.write_text("user default on nopass ~* +@all\n")
    with pytest.raises(table.AclError, match="password"):
        EngineDriver(ServerSettings(acl_file=acl_file, **option))


def test_config_set_cannot_redirect_acl_save(engine_client):
    for name in ("aclfile", "acl-file", "requires-password"):
        assert engine_client("CONFIG", "SET", name, "x").value.startswith(b"ERR Unknown option")


def test_digest_depends_only_on_users_and_revision_comments(acl_file):
    def get_digest(text):
        acl_file.write_bytes(text.encode())
        return table.UserTable(ServerSettings(acl_file=acl_file)).file_digest

    users = "user ann on >a\nuser bob on >b"
    digest = get_digest(users)
    assert digest == hashlib.sha256(users.encode()).hexdigest()  # PostgreSQL stores it
    assert (
        get_digest("\ufeff# on gateway-2\r\nuser bob  on >b \r\n\r\nuser ann on >a\r\n") == digest
    )
    changed_texts = [f"{users} +get", f"# revision 2\n{users}", f"{users}\n#Revision: 3", ""]
    assert len({digest, *map(get_digest, changed_texts)}) == 5
