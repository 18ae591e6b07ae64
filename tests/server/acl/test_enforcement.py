"""A user's permissions apply on every path by which a command can run."""

import random
import uuid

import pytest

import keyrail
from harness.differential import TaggedReply, pack_command
from harness.engines import EngineDriver
from keyrail.server.engine.keyspace import Database
from keyrail.server.frontends import embedded
from keyrail.server.settings import ServerSettings

OK = TaggedReply("+", b"OK")


def test_commands_keys_and_channels_are_checked_as_in_redis(connect_as_user):
    connect_as_user("~app:* %R~shared:* &app:* +@all -@dangerous +sort").run_commands("""
        ACL WHOAMI
        SET app:1 v
        SET other v
        SET shared:1 v
        GET shared:1
        MGET app:1 other
        RENAME app:1 other
        COPY shared:1 app:2
        FLUSHALL
        CONFIG GET maxmemory
        GET
        PUBLISH app:news m
        PUBLISH other m
        SUBSCRIBE app:news other
        PSUBSCRIBE *
        SORT app:list BY nosort
        SORT app:list BY other:*
        SORT app:list GET other:*
        SORT app:list STORE other
        RESET
        ACL WHOAMI
    """)


def test_scripts_and_functions_run_with_the_callers_permissions(admin, connect_as_user):
    library = (
        "#!lua name=l\nredis.register_function('f', function() return redis.call('get','b') end)"
    )
    admin("FUNCTION", "LOAD", library)
    client = connect_as_user("~a +@scripting +set +get +publish +sort")
    for call in ("'set','a',1", "'set','b',1", "'del','a'", "'publish','c','m'", "'nosuch'"):
        client("EVAL", f"return redis.pcall({call})", 0)
        client("EVAL", f"return redis.acl_check_cmd({call})", 0)
    client("EVAL", "return redis.pcall('sort', 'a', 'GET', '*')", 0)
    client("EVAL", "return 1", 1, "b")
    client("EVAL", "return 1", 2, "b")
    assert b"ACL failure in script" in client("FCALL f 0").value
    assert admin("EVAL", "return redis.call('exists', 'a', 'b')", 0) == 1


def test_denied_command_aborts_its_transaction(admin, connect_as_user):
    client = connect_as_user("~a +@transaction +incr")
    client.run_commands("MULTI\n INCR a\n INCR b\n EXEC")
    assert admin("EXISTS a b") == 0


def test_exec_checks_permissions_that_were_revoked_after_queueing(admin, connect_as_user):
    client = connect_as_user("~* &* +@all")
    client.run_commands("MULTI\n INCR a\n INCR b\n DEL a\n PUBLISH c m")
    admin("ACL SETUSER ann resetkeys resetchannels ~a -del")
    replies = client("EXEC")
    assert [reply.value[:6] for reply in replies[1:]] == [b"NOPERM"] * 3
    assert admin("MGET a b") == [b"1", None]


def test_revocation_applies_to_the_next_command_of_a_pipeline(engine_client):
    requests = ["SET a 1", "ACL SETUSER default -set", "SET a 2", "GET a"]
    engine_client.send_bytes(b"".join(map(pack_command, requests)))
    replies = [engine_client.read() for _ in requests]
    assert (replies[2].value[:6], replies[3]) == (b"NOPERM", b"1")


@pytest.mark.parametrize("initial_rules", ["~* &* +@all", "~source ~target +blmove"])
def test_blocked_command_fails_when_its_permission_is_revoked(driver, engine_client, initial_rules):
    engine_client(f"ACL SETUSER ann on nopass {initial_rules}")
    client = driver.connect()
    client("AUTH ann x")
    client.send("BLMOVE source target LEFT LEFT 0")
    engine_client("ACL SETUSER ann -ping")
    assert client.session.blocked_command
    engine_client("ACL SETUSER ann resetkeys ~source")
    engine_client("RPUSH source item")
    assert client.read().value == b"NOPERM No permissions to access a key"
    assert engine_client("LLEN source") == 1


@pytest.mark.parametrize(
    ("request_text", "change", "is_closed"),
    [
        ("PING", "DELUSER ann", True),
        ("PING", "SETUSER ann off resetpass", False),
        ("SUBSCRIBE a", "SETUSER ann resetchannels &b", True),
        ("SUBSCRIBE a", "SETUSER ann resetchannels &a*", False),
        ("SSUBSCRIBE a", "SETUSER ann resetchannels", True),
        ("PSUBSCRIBE a*", "SETUSER ann resetchannels &a?", True),
        ("PSUBSCRIBE a*", "SETUSER ann resetchannels &a*", False),
        ("MONITOR", "SETUSER ann -@admin", True),
        ("MONITOR", "SETUSER ann -get", False),
    ],
)
def test_connection_closes_when_it_may_no_longer_receive(
    driver, engine_client, request_text, change, is_closed
):
    engine_client("ACL SETUSER ann on >secret ~* &* +@all")
    client = driver.connect()
    client("AUTH ann secret")
    client(request_text)
    engine_client(f"ACL {change}")
    assert client.session.closed == is_closed
    assert not engine_client.session.closed


def test_user_that_deletes_itself_gets_a_reply_and_runs_nothing_more(driver, engine_client):
    engine_client("ACL SETUSER ann on nopass ~* &* +@all")
    client = driver.connect()
    for request in ("AUTH ann x", "MULTI", "ACL DELUSER ann", "SET a 1"):
        client(request)
    deleted_count, set_reply = client("EXEC")
    assert (deleted_count, set_reply.value[:6], client.session.closed) == (1, b"NOPERM", True)


def test_client_list_and_kill_use_the_user_name(driver, engine_client):
    engine_client("ACL SETUSER ann on nopass")
    client = driver.connect()
    client("HELLO 3 AUTH ann x")
    assert b" user=ann " in engine_client("CLIENT LIST")
    assert engine_client("CLIENT KILL USER ann") == 1
    assert client.session.closed


def test_requirepass_is_the_password_of_the_default_user(driver, engine_client):
    engine_client("ACL SETUSER default >old")
    engine_client("CONFIG SET requirepass new")
    client = driver.connect()
    assert client("AUTH old").value.startswith(b"WRONGPASS")
    assert client("AUTH new") == OK
    engine_client("ACL SETUSER default off")
    assert driver.connect()("AUTH new").value.startswith(b"WRONGPASS")


def test_default_user_cannot_lose_its_password_on_a_remote_address():
    driver = EngineDriver(ServerSettings(requirepass=b"secret", requires_password=True))
    client = driver.connect()
    client("AUTH secret")
    for request in ("ACL SETUSER default nopass", "CONFIG SET requirepass ''"):
        assert b"non-loopback" in client(request).value
    assert driver.connect()("PING").value.startswith(b"NOAUTH")


def test_in_process_calls_are_checked():
    name = uuid.uuid4().hex
    with keyrail.connect(f"memory://{name}") as db:
        db.set("secret", "value")
        embedded._engines_by_name[name].engine.users.set_user(b"default", [b"resetkeys"])
        with pytest.raises(keyrail.Error, match="NOPERM"):
            db.get("secret")


@pytest.mark.parametrize(
    ("start", "options"),
    [
        ("SORT a", "STORE x|STORE a|BY x|BY x*|BY STORE|GET x*|GET STORE|LIMIT 0 1|ALPHA|x|a"),
        ("GEORADIUS a 0 0 1 m", "STORE x|STOREDIST x|STORE a|COUNT 1|ANY|ASC|STORE|x|a"),
        ("GEORADIUSBYMEMBER a STORE 1 m", "STORE x|STOREDIST x|STORE a|COUNT 1|STORE|x|a"),
        ("XREAD", "COUNT 1|STREAMS a 0|STREAMS x 0|STREAMS a x 0 0|STREAMS|x|0"),
        ("XREADGROUP", "GROUP g c|GROUP STREAMS a|NOACK|STREAMS a >|STREAMS x >|STREAMS|x"),
        ("ZUNIONSTORE a", "1 a|1 x|2 a x|+1 x|01 x|' 1' x|WEIGHTS 1|a|x"),
        ("LMPOP", "1 a|1 x|2 a x|+1 x|1.0 x|LEFT|COUNT 1|x"),
    ],
)
def test_handler_uses_no_key_that_the_check_did_not_see(engine_client, monkeypatch, start, options):
    """The catalog and the handler each parse these commands' arguments to find their keys."""
    engine_client("RPUSH a 1" if start.startswith("SORT") else "GEOADD a 0 0 STORE")
    engine_client("ACL SETUSER default resetkeys ~a")
    used_keys = set()

    def record_keys(method):
        return lambda db, key, *args, **kwargs: (
            used_keys.add(key) or method(db, key, *args, **kwargs)
        )

    for name in ("lookup", "peek", "put"):
        monkeypatch.setattr(Database, name, record_keys(getattr(Database, name)))
    generator = random.Random(1)
    for _ in range(300):
        arguments = generator.choices(options.split("|"), k=generator.randint(1, 4))
        engine_client(" ".join([start, *arguments]))
    assert used_keys == {b"a"}
