"""Backups, the stored format, and startup errors.

format_N.sql is a pg_dump of SAMPLE as format N stored it. Every later release must open it, so it
is never rewritten. `python -m tests.server.postgres.test_formats` writes a new format's dump, when
that format is released.
"""

import contextlib
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import postgres
from harness.calling import wait_until
from harness.postgres import TIMEOUT_SECONDS, connect_when_ready, send_command
from keyrail.server.postgres import schema as formats
from keyrail.server.postgres.config import PostgresConfig, StoreConfigError
from keyrail.server.postgres.election import OwnerElection
from keyrail.server.settings import ServerSettings

TEST_DIRECTORY = Path(__file__).parent
FUTURE_MS = 9_000_000_000_000
LONG_NAME = "k" * 600
SAMPLE = f"""
    SET text é PXAT {FUTURE_MS}
    SET {LONG_NAME} long
    JSON.SET document $ [1,null]
    BF.ADD filter a
    SETBIT bits 9000 1
    PFADD sketch a b c
    RPUSH list a c
    LINSERT list AFTER a b
    HSET hash z 1 {LONG_NAME} 2 a 3
    HPEXPIREAT hash {FUTURE_MS} FIELDS 1 z
    SADD set z a
    ZADD zset -inf a 0.1 b
    XADD stream 1-1 f v
    XADD stream 2-1 f w
    XGROUP CREATE stream group 0
    XREADGROUP GROUP group ann COUNT 1 STREAMS stream >
    FUNCTION LOAD "#!lua name=lib\nredis.register_function('one', function() return 1 end)"
    SWAPDB 0 2
""".split("\n    ")[1:]
EXPECTED = {
    "GET text": "é".encode(),
    "PEXPIRETIME text": FUTURE_MS,
    f"GET {LONG_NAME}": b"long",
    "BITPOS bits 1": 9000,
    "PFCOUNT sketch": 3,
    "LRANGE list 0 -1": [b"a", b"b", b"c"],
    "HGETALL hash": [b"z", b"1", LONG_NAME.encode(), b"2", b"a", b"3"],
    "HPEXPIRETIME hash FIELDS 2 z a": [FUTURE_MS, -1],
    "SMEMBERS set": [b"z", b"a"],
    "ZRANGE zset 0 -1 WITHSCORES": [b"a", b"-inf", b"b", b"0.1"],
    "XPENDING stream group": [1, b"1-1", b"1-1", [[b"ann", b"1"]]],
    "XREADGROUP GROUP group ann STREAMS stream >": [[b"stream", [[b"2-1", [b"f", b"w"]]]]],
    "FCALL one 0": 1,
    "JSON.GET document": b"[1,null]",
    "BF.MEXISTS filter a b": [1, 0],
    "DBSIZE": 11,
}


def dump_sample(cluster):
    with postgres.create_gateway(cluster.url, "--schema=sample") as gateway:
        client = connect_when_ready(gateway)
        for command in SAMPLE:
            client(command)
        gateway.process.terminate()
        gateway.process.wait()
    command = [cluster.bin_directory / "pg_dump", "--schema=sample", "--no-owner", "--inserts"]
    dump = subprocess.check_output([*command, cluster.url], text=True)
    cluster.run_sql("drop schema sample cascade")
    return re.sub(r"(?m)^(--.*|\\.*restrict .*|)\n", "", dump)


def restore_and_check_dump(cluster, dump, *options):
    cluster.run_sql(dump)
    with postgres.create_gateway(cluster.url, "--schema=sample", *options) as gateway:
        client = connect_when_ready(gateway)
        client("SELECT 2")
        assert {command: client(command) for command in EXPECTED} == EXPECTED
    assert cluster.run_sql("select version from sample.format") == [(formats.FORMAT,)]
    assert cluster.run_sql(
        "select kind, element_count from sample.stored_keys where element_count > 0 order by 1"
    ) == [("hash", 3), ("list", 3), ("set", 2), ("stream", 2), ("zset", 2)]
    cluster.run_sql("drop schema sample cascade")


def test_pg_dump_and_restore_preserve_every_type(cluster):
    restore_and_check_dump(cluster, dump_sample(cluster))


@pytest.mark.parametrize("name", sorted(path.name for path in TEST_DIRECTORY.glob("format_*.sql")))
def test_dump_of_every_released_format_can_be_opened(cluster, name):
    restore_and_check_dump(cluster, (TEST_DIRECTORY / name).read_text("utf-8"))


def test_collections_that_format_1_stored_load_by_page_after_the_migration(cluster):
    dump = (TEST_DIRECTORY / "format_1.sql").read_text("utf-8")
    dump += "set keyrail.writing = 'on'; update sample.stored_keys set size = size + 5000"
    restore_and_check_dump(cluster, dump, "--max-memory=1")


def test_later_release_migrates_only_after_it_becomes_the_owner(
    start_gateway, cluster, schema, run_sql, tmp_path, monkeypatch
):
    old_owner = start_gateway()
    connect_when_ready(old_owner)("SET a 1")
    old_standby = start_gateway()
    wait_until(lambda: send_command(old_standby, "PING"), TIMEOUT_SECONDS)
    old_standby.process.send_signal(signal.SIGSTOP)

    shutil.copytree(formats.FORMATS, tmp_path, dirs_exist_ok=True)
    (migration_directory := tmp_path / str(next_version := formats.FORMAT + 1)).mkdir()
    (migration_directory / "change.sql").write_text("update {schema}.stored_keys set value = '2';")
    monkeypatch.setattr(formats, "FORMATS", tmp_path)
    monkeypatch.setattr(formats, "FORMAT", next_version)
    election = OwnerElection(PostgresConfig(cluster.url, schema), ServerSettings())
    assert election.try_become_owner() is None
    assert run_sql("select version, value from redis.format, redis.strings") == [
        (next_version - 1, "1")
    ]
    old_owner.process.terminate()
    with contextlib.closing(wait_until(election.try_become_owner, TIMEOUT_SECONDS)):
        assert run_sql("select version, value from redis.format, redis.strings") == [
            (next_version, "2")
        ]

    old_standby.process.send_signal(signal.SIGCONT)
    assert old_standby.process.wait(30) == 1
    assert "upgrade keyrail" in old_standby.log_file.read_text()
    assert f"is in format {next_version}" in get_startup_error(
        "--store", cluster.url, "--schema", schema
    )


def get_startup_error(*options, prelude=""):
    program = f"import sys\n{prelude}\nfrom keyrail.cli import main\nmain()"
    command = [sys.executable, "-c", program, "serve", "--port=0", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert "hunter" not in line
    return line


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://nobody:hunter2@{}/app", 'role "nobody" does not exist'),
        ("postgresql://app:hunter2@{}/postgres", "permission denied for database"),
        ("postgresql://app:hunter2@{}/app?speed=fast", "must be a libpq parameter"),
        ("mysql://app:hunter2@{}/app", "starts with postgresql://"),
    ],
)
def test_startup_error_for_invalid_url_includes_cause_and_omits_password(cluster, url, cause):
    assert cause in get_startup_error("--store", url.format(f"{postgres.HOST}:{cluster.port}"))


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("postgresql://app:x@hunter2@host/app", "%40"),
        ("postgresql://host?password=x@hunter2", "%40"),
        ("postgresql://app:hunter/2@host/app", "%2F"),
        ("postgresql://app:hunter%2@host/app", "%25"),
        ("postgresql://app:hunter2/app", "port must be an integer"),
    ],
)
def test_password_is_never_parsed_as_a_host_or_port(url, advice):
    with pytest.raises(StoreConfigError, match=advice) as exception_info:
        PostgresConfig(url)
    assert "hunter" not in str(exception_info.value)


@pytest.mark.parametrize(
    ("url", "parameters"),
    [
        ("postgres://a:1,b,[::1]:3/app", {"host": "a,b,::1", "port": "1,,3"}),
        ("postgresql:///app?host=/run/postgresql", {"host": "/run/postgresql"}),
        ("postgresql://%2Frun%2Fpostgresql/app", {"host": "/run/postgresql"}),
        ("postgresql://me%40cloud:a?b=c#d@host", {"user": "me@cloud", "password": "a?b=c#d"}),
        ("postgresql://?service=app&connect_timeout=9", {"service": "app", "connect_timeout": "9"}),
    ],
)
def test_libpq_urls_are_parsed_into_connection_parameters(url, parameters):
    assert parameters.items() <= PostgresConfig(url).parameters.items()


def test_missing_driver_and_invalid_options_fail_at_startup(cluster):
    hide_driver_prelude = "sys.modules['psycopg'] = None"
    assert "'psycopg[binary]>=3.3'" in get_startup_error(
        "--store", cluster.url, prelude=hide_driver_prelude
    )
    assert "lower-case" in get_startup_error("--store", cluster.url, "--schema", 'a";b')
    assert "need --store" in get_startup_error("--unlogged")
    assert "use --max-memory" in get_startup_error("--max-data=1gb")
    assert "such as 500mb" in get_startup_error("--store", cluster.url, "--max-data=1tib")


def test_role_that_owns_only_its_schema_can_serve(start_gateway, cluster, schema):
    grant = f"create role {schema} login; create schema authorization {schema}"
    cluster.run_sql(grant, role="postgres")
    assert connect_when_ready(start_gateway(url=cluster.build_url(schema)))("INCR n") == 1


if __name__ == "__main__":
    with (
        postgres.PostgresCluster() as cluster,
        (TEST_DIRECTORY / f"format_{formats.FORMAT}.sql").open("x") as file,
    ):
        file.write(dump_sample(cluster))
