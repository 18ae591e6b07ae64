import random
import struct

import pytest
import redis

from harness.differential import normalize_to_types, pack_command
from harness.engines import EngineDriver
from keyrail.server.settings import ServerSettings


def test_connection_commands_match_redis(differential):
    differential.run_commands("""
        PING
        PING ''
        ECHO x
        AUTH x
        AUTH default x
        AUTH other x
        AUTH a b c
        HELLO 4
        HELLO x
        HELLO 2 SETNAME
        HELLO 2 SETNAME 'a b'
        CLIENT GETNAME
        CLIENT SETNAME 'a b'
        client SetName me
        CLIENT GETNAME
        CLIENT SETINFO lib-name 'a b'
        CLIENT SETINFO colour red
        CLIENT SETINFO LIB-VER 1
        CLIENT KILL 192.0.2.1:1
        CLIENT KILL ID 0
        CLIENT KILL USER x
        CLIENT KILL ID 99999999 SKIPME maybe
        CLIENT LIST TYPE x
        CLIENT LIST ID x
        CLIENT UNBLOCK 99999999
        CLIENT UNBLOCK 1 x
        CLIENT
        CLIENT nosuch
        nosuch a 'b c'
        WAIT 0 0
        WAIT 1 5
        ACL WHOAMI
        CLUSTER SLOTS
    """)
    differential(
        "HELLO", normalize=lambda reply: normalize_to_types(getattr(reply, "value", reply)[:-1])
    )  # except the module list
    for command in ("TIME", "ROLE", "CLIENT INFO", "INFO"):
        differential(command, normalize=normalize_to_types)
    differential("QUIT")
    with pytest.raises(EOFError):
        differential.keyrail_client.read()


def test_config_get_and_set_match_redis(differential):
    differential.run_commands("""
        CONFIG GET maxmemory-policy
        CONFIG GET nosuch
        CONFIG GET LUA-TIME-LIMI?
        CONFIG SET nosuch 1
        CONFIG SET maxmemory x
        CONFIG SET maxclients x
        CONFIG SET databases 1
        CONFIG SET hz 10 hz 10
        CONFIG SET hz 10 x
        CONFIG SET maxmemory 1gb notify-keyspace-events ?
        CONFIG GET maxmemory
        CONFIG SET notify-keyspace-events EmKA
        CONFIG GET notify-keyspace-events
    """)


@pytest.mark.parametrize("change", ["appendonly yes", "save '1 1'", "maxmemory-policy allkeys-lfu"])
def test_config_set_rejects_unsupported_value(engine_client, change):
    assert engine_client(f"CONFIG SET {change}").value.startswith(b"ERR CONFIG SET failed")


def test_command_info_arity_and_keys_match_redis(differential):
    for name, *_ in differential.keyrail_client("COMMAND"):
        if differential.redis_client("COMMAND INFO " + name.decode()) != [None]:
            differential(
                "COMMAND", "INFO", name, normalize=lambda reply: reply[0][:2] + reply[0][3:6]
            )
    for command in ("MSET a 1 b 2", "EVAL s 1 k v", "EVAL s 0", "PING", "GET", "NOSUCH a"):
        differential(f"COMMAND GETKEYS {command}")


def test_client_reply_skip_and_off_suppress_replies(differential):
    commands = ["CLIENT REPLY SKIP", "INCR n", "INCR n", "CLIENT REPLY OFF", "INCR n", "NOSUCH"]
    for client in (differential.keyrail_client, differential.redis_client):
        client.send_bytes(b"".join(map(pack_command, commands)))
    assert differential.read() == 2
    differential.run_commands("CLIENT REPLY ON\n GET n")


def test_commands_require_auth_when_password_is_set():
    client = EngineDriver(ServerSettings(requirepass=b"secret")).connect()
    for command in ("GET k", "HELLO 3", "MULTI", "SUBSCRIBE c", "CONFIG GET requirepass"):
        assert client(command).value.startswith(b"NOAUTH")
    assert client("AUTH wrong").value.startswith(b"WRONGPASS")
    client.send_bytes(
        pack_command("HELLO 3 AUTH default secret") + pack_command("SET", "k", "x" * 100_000)
    )
    assert [client.read().marker, client.read().value] == ["%", b"OK"]
    client("RESET")
    assert client("GET k").value.startswith(b"NOAUTH")


def test_client_kill_disconnects_matching_client(driver, engine_client):
    other_client = driver.connect()
    other_client("SUBSCRIBE c")
    assert engine_client("CLIENT KILL TYPE pubsub") == 1
    assert other_client.session.closed
    assert engine_client("PUBLISH c x") == 0


def test_redis_py_parses_info_client_info_and_command(keyrail_server_process):
    with redis.Redis(port=keyrail_server_process.port, client_name="me") as client:
        client.flushall()
        client.config_resetstat()
        client.set("k", "v", ex=100)
        client.mget("k", "absent")
        info = client.info("everything")
        assert (info["redis_version"], info["role"]) == ("7.4.0", "master")
        assert (info["keyspace_hits"], info["keyspace_misses"]) == (1, 1)
        assert (info["db0"]["expires"], info["cmdstat_set"]["calls"]) == (1, 1)
        assert client.client_info()["name"] == "me"
        assert client.command()["get"]["first_key_pos"] == 1


def test_slowlog_and_monitor_redact_passwords(driver, engine_client):
    monitor = driver.connect()
    monitor("MONITOR")
    engine_client("CONFIG SET slowlog-log-slower-than 0")
    engine_client("AUTH default secret")
    engine_client("SET", "k", b"a\n\xff")
    assert monitor.read().value.endswith(b'] "AUTH" "(redacted)" "(redacted)"')
    assert monitor.read().value.endswith(rb'] "SET" "k" "a\n\xff"')
    assert [entry[3] for entry in engine_client("SLOWLOG GET 2")] == [
        [b"SET", b"k", b"a\n\xff"],
        [b"AUTH", b"(redacted)", b"(redacted)"],
    ]


def test_restore_accepts_dump_and_rejects_existing_key_or_bad_checksum(engine_client):
    engine_client("APPEND k text")
    payload = engine_client("DUMP k")
    assert engine_client("RESTORE", "k", 0, payload).value.startswith(b"BUSYKEY")
    assert b"checksum" in engine_client("RESTORE", "j", 0, payload.replace(b"text", b"test")).value
    engine_client("RESTORE", "j", 100_000, payload)
    assert (engine_client("GET j"), engine_client("TTL j")) == (b"text", 100)


def test_lcs_matches_redis(differential):
    generator = random.Random(1)
    for _ in range(30):
        differential(
            "MSET",
            *(
                argument
                for key in "ab"
                for argument in (key, "".join(generator.choices("abc", k=40)))
            ),
        )
        differential.run_commands(
            "LCS a b\n LCS a b LEN\n LCS a b IDX MINMATCHLEN 2 WITHMATCHLEN\n LCS a c IDX"
        )


def test_double_formatting_matches_redis(differential):
    generator = random.Random(1)
    numbers = [
        mantissa * 10.0**exponent
        for mantissa in (1, -1.5, 123.456, 12345678)
        for exponent in range(-12, 25)
    ]
    numbers += [2.0**62, 2.0**63, 5e-324, *struct.unpack("3d", generator.randbytes(24))]
    for number in numbers:
        differential("EVAL", "redis.setresp(3) return {double=tonumber(ARGV[1])}", 0, repr(number))
