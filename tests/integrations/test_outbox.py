"""`keyrail.outbox` on each type of connection, against a gateway."""

import asyncio
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import keyrail
from harness import postgres, servers
from harness.calling import wait_until
from harness.postgres import TIMEOUT_SECONDS
from keyrail.commands.lists import rpush

EXAMPLES = Path(__file__).parents[2] / "examples"


@dataclasses.dataclass
class Job:
    order_id: int


@pytest.fixture(scope="module")
def cluster(postgresql):
    return postgresql(postgres.BUILDS[0])


@pytest.fixture(scope="module")
def gateway(cluster):
    with postgres.create_gateway(cluster.url) as gateway:
        yield gateway
        assert cluster.run_sql("select error from redis.outbox_failures") == []
    cluster.run_sql("drop schema redis cascade")


@pytest.fixture
def db(gateway):
    postgres.connect_when_ready(gateway)("FLUSHALL")
    with keyrail.connect(gateway.url, timeout=30) as db:
        yield db


@pytest.fixture
def connection(cluster, db):
    with psycopg.connect(cluster.url, row_factory=psycopg.rows.dict_row) as connection:
        yield connection


@pytest.fixture
def wait_until_applied(cluster):
    query = "select 1 from redis.outbox_pending"
    return lambda: wait_until(lambda: not cluster.run_sql(query), TIMEOUT_SECONDS)


def get_sqlalchemy_url(cluster):
    return cluster.url.replace("postgresql:", "postgresql+psycopg:")


@pytest.fixture(params=["psycopg", "raw cursors", "Session", "scoped_session", "Connection"])
def blocking_connection(request, cluster):
    if request.param in ("psycopg", "raw cursors"):
        factory = psycopg.Cursor if request.param == "psycopg" else psycopg.RawCursor
        connection = psycopg.connect(cluster.url, cursor_factory=factory)
    else:
        engine = sqlalchemy.create_engine(
            get_sqlalchemy_url(cluster), poolclass=sqlalchemy.NullPool
        )
        connection = {
            "Session": lambda: orm.Session(engine),
            "scoped_session": lambda: orm.scoped_session(orm.sessionmaker(engine)),
            "Connection": engine.connect,
        }[request.param]()
    yield connection
    connection.close()


def test_blocking_connection_enqueues_only_what_it_commits(
    db, blocking_connection, wait_until_applied
):
    for job, end_transaction in [
        ("rolled back", blocking_connection.rollback),
        ("committed 100% :a {b}", blocking_connection.commit),
    ]:
        with keyrail.outbox(blocking_connection) as batch:
            batch.rpush("jobs", job, 2)
        end_transaction()
    wait_until_applied()
    assert db.lrange("jobs", 0, -1) == ["committed 100% :a {b}", "2"]


@pytest.mark.parametrize("library", ["psycopg", "sqlalchemy"])
async def test_asyncio_connection_enqueues_only_what_it_commits(
    db, cluster, library, open_cache, gateway, wait_until_applied
):
    if library == "psycopg":
        connection = await psycopg.AsyncConnection.connect(cluster.url)
    else:
        engine = create_async_engine(get_sqlalchemy_url(cluster), poolclass=sqlalchemy.NullPool)
        connection = AsyncSession(engine)
    region = open_cache(gateway.url).region("stock", int, ttl=60)
    await region.aput("teapot", 1)
    async with connection:
        with pytest.raises(keyrail.ArgumentError, match="needs `async with`"):
            keyrail.outbox(connection).__enter__()
        for job, end_transaction in [("a", connection.rollback), ("b", connection.commit)]:
            async with keyrail.outbox(connection) as batch:
                batch.rpush("jobs", job)
                batch.invalidate(region, "teapot")
            await end_transaction()
    await asyncio.to_thread(wait_until_applied)
    assert db.lrange("jobs", 0, -1) == ["b"]
    assert await region.aget("teapot", lambda _: 2) == 2


def test_typed_keys_scripts_namespace_and_database_match_the_client(
    connection, gateway, wait_until_applied
):
    jobs, blob = keyrail.Key("jobs:{queue}", Job, ttl=600)(queue="mail"), keyrail.typed("b", bytes)
    script = keyrail.Script("return redis.call('INCRBY', KEYS[1], ARGV[1])", int)
    with keyrail.outbox(connection, namespace="shop", db=2) as batch:
        pending = batch.rpush(jobs, Job(7))
        batch.set(blob, bytes(range(256)))
        batch.evalsha(script, ["counter"], [5])
        batch.run(rpush("numbers", 1.5))
        batch.json.set("document", "$", {"a": 1})
        batch.delete()
    connection.execute("select redis.enqueue('SET', 'plain', '1')")
    connection.commit()
    with pytest.raises(keyrail.ArgumentError, match="has no result"):
        pending.result()
    wait_until_applied()
    with keyrail.connect(f"{gateway.url}/2", namespace="shop", timeout=30) as db:
        assert (db.lrange(jobs, 0, -1), db.get(blob)) == ([Job(7)], bytes(range(256)))
        assert (db.get("counter"), db.lpop("numbers"), db.exists("document")) == ("5", "1.5", 1)
        assert 0 < db.ttl(jobs) <= 600
    assert postgres.send_command(gateway, "GET plain") == b"1"


def test_block_that_raises_enqueues_nothing(db, connection, wait_until_applied):
    with pytest.raises(ZeroDivisionError), keyrail.outbox(connection) as batch:  # noqa: PT012
        batch.rpush("jobs", "job")
        raise ZeroDivisionError
    connection.commit()
    wait_until_applied()
    assert not db.exists("jobs")


def test_block_is_a_transaction_in_autocommit_mode(db, connection, wait_until_applied):
    connection.autocommit = True
    connection.execute("create temporary table orders (id integer)")

    def create_order(order_id):
        with keyrail.outbox(connection) as batch:
            connection.execute("insert into orders values (%s)", [order_id])
            batch.rpush("jobs", 1 // order_id)

    create_order(1)
    pytest.raises(ZeroDivisionError, create_order, 0)
    wait_until_applied()
    assert connection.execute("select id from orders").fetchall() == [{"id": 1}]
    assert db.lrange("jobs", 0, -1) == ["1"]


def test_transaction_that_ends_inside_the_block_is_an_error(db, blocking_connection):
    def enqueue_and_end(end_transaction):
        with keyrail.outbox(blocking_connection) as batch:
            batch.rpush("jobs", "secret")
            end_transaction()

    for end_transaction in (blocking_connection.commit, blocking_connection.rollback):
        with pytest.raises(Exception, match="transaction ended inside") as exception_info:
            enqueue_and_end(end_transaction)
        assert "secret" not in str(exception_info.value)
        blocking_connection.rollback()


def test_command_in_a_savepoint_that_began_inside_the_block_is_refused(db, blocking_connection):
    begin_savepoint = getattr(blocking_connection, "begin_nested", None)
    with (
        keyrail.outbox(blocking_connection) as batch,
        (begin_savepoint or blocking_connection.transaction)(),
    ):
        with pytest.raises(keyrail.ArgumentError, match="nested transaction"):
            batch.rpush("jobs", "outer block")
        with keyrail.outbox(blocking_connection) as inner_batch:
            inner_batch.rpush("jobs", "inner block")
    blocking_connection.commit()
    assert db.blpop("jobs", 30) == ("jobs", "inner block")


def test_refused_command_raises_and_leaves_the_transaction_usable(db, connection):
    policy = keyrail.Policy(allow_prefixes="jobs", max_batch_commands=1)
    with keyrail.outbox(connection, policy=policy) as batch:
        for reason, queue_command in {
            "blocking command": lambda: batch.blpop("jobs", 1),
            "administrative command": lambda: batch.admin.dbsize(),
            "not a write": lambda: batch.get("jobs"),
            "allow_prefixes": lambda: batch.set("other", "1"),
        }.items():
            with pytest.raises(keyrail.PolicyError, match=reason):
                queue_command()
        batch.rpush("jobs", "job")
        with pytest.raises(keyrail.PolicyError, match="max_batch_commands"):
            batch.rpush("jobs", "job")
    with pytest.raises(keyrail.ArgumentError, match="only inside"):
        batch.rpush("jobs", "late")
    connection.commit()
    assert db.blpop("jobs", 30) == ("jobs", "job")


def test_invalid_arguments_and_missing_setup_name_the_cause(connection, cluster, db):
    with pytest.raises(keyrail.ArgumentError, match=r"not builtins\.str"):
        keyrail.outbox(cluster.url)
    for options in ({"schema": 'a"; drop'}, {"db": 16}, {"namespace": ""}, {"policy": {}}):
        with pytest.raises(keyrail.ConfigError, match=f"{next(iter(options))} must be"):
            keyrail.outbox(connection, **options)

    def enqueue_job(connection, **options):
        with keyrail.outbox(connection, **options) as batch:
            batch.rpush("jobs", "job")

    with pytest.raises(psycopg.errors.InvalidSchemaName, match="start keyrail serve"):
        enqueue_job(connection, schema="other")
    cluster.run_sql(
        f"create role {(role := postgres.generate_schema_name())} login", role="postgres"
    )
    with (
        psycopg.connect(cluster.build_url(role)) as other_connection,
        pytest.raises(psycopg.errors.InsufficientPrivilege, match="grant execute on function"),
    ):
        enqueue_job(other_connection)


def test_invalidations_apply_after_the_commit_and_reach_local_tiers(
    connection, gateway, open_cache, wait_until_applied
):
    cache = open_cache(f"{gateway.url}/1", local=100)
    stock = dict.fromkeys("abc", 1)

    @cache.cached(ttl=600, name="stock", tags=["product:{name}"])
    def load_stock(name: str) -> int:
        return stock[name]

    def load_all():
        return list(map(load_stock, "abc"))

    assert load_all() == load_all() == [1, 1, 1]
    stock.update(a=2, b=2, c=2)
    for end_transaction, expected in [
        (connection.rollback, [1, 1, 1]),
        (connection.commit, [2, 2, 1]),
    ]:
        with keyrail.outbox(connection) as batch:
            batch.invalidate(load_stock, "a")
            batch.invalidate_tag(cache, "product:b")
        assert load_all() == [1, 1, 1]
        end_transaction()
        wait_until_applied()
        wait_until(lambda expected=expected: load_all() == expected)
    with keyrail.outbox(connection) as batch:
        batch.clear(load_stock)
    connection.commit()
    wait_until(lambda: load_all() == [2, 2, 2], TIMEOUT_SECONDS)


def test_invalidation_reaches_result_tags_and_another_signature(
    connection, gateway, open_cache, wait_until_applied
):
    old_cache, new_cache, stock = open_cache(gateway.url), open_cache(gateway.url), {"a": 1}

    @old_cache.cached(ttl=600, name="stock")
    def load_old(name: str) -> int:
        return stock[name]

    @new_cache.cached(ttl=600, name="stock")
    def load_new(name: str, is_reserved: bool = False) -> int:
        return stock[name]

    @new_cache.cached(ttl=600, name="all", result_tags=lambda rows: [f"row:{key}" for key in rows])
    def load_all() -> dict[str, int]:
        return dict(stock)

    assert (load_old("a"), load_new("a"), load_all()) == (1, 1, {"a": 1})
    stock["a"] = 2
    assert (load_old("a"), load_new("a"), load_all()) == (1, 1, {"a": 1})
    with keyrail.outbox(connection) as batch:
        batch.invalidate(load_new, "a")
        batch.invalidate_tag(new_cache, "row:a")
    connection.commit()
    wait_until_applied()
    assert (load_old("a"), load_new("a"), load_all()) == (2, 2, {"a": 2})


def test_cache_on_another_server_is_refused_but_an_unavailable_one_is_not(
    connection, open_cache, redis_url
):
    def invalidate_tag(url):
        with keyrail.outbox(connection) as batch:
            batch.invalidate_tag(open_cache(url), "tag")

    for url in (redis_url, "memory://"):
        with pytest.raises(keyrail.ConfigError, match="not a gateway of the schema redis"):
            invalidate_tag(url)
    with servers.create_real_server() as stopped_server:
        stopped_server.kill()
        invalidate_tag(stopped_server.url)
    assert connection.execute("select from redis.outbox_pending").rowcount
    connection.rollback()


DJANGO_CLIENT_SCRIPT = """
import django.test, keyrail, keyrail.cache.core
keyrail.cache.core.DEFAULT_TIMEOUT_SECONDS = 10
import outbox_app
from django.db import connection, transaction
from harness.calling import wait_until

outbox_app.create_tables()
client = django.test.Client(SERVER_NAME="localhost")
for stock, status in [(2, 201), (1, 201), (0, 409)]:
    wait_until(lambda: client.get("/products/teapot").json() == {"in_stock": stock}, 60)
    assert client.post("/products/teapot/orders").status_code == status
with keyrail.outbox(connection, namespace="shop") as batch:  # in autocommit mode
    with transaction.atomic():
        try:
            batch.rpush(outbox_app.JOBS, 98)
        except keyrail.ArgumentError:
            pass
    batch.rpush(outbox_app.JOBS, 99)
"""


def test_django_example_runs_one_job_for_each_committed_order(db, cluster, gateway):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [EXAMPLES, EXAMPLES.parent / "tools"])),
        "KEYRAIL_URL": gateway.url,
        "PGHOST": servers.HOST,
        "PGPORT": str(cluster.port),
        "PGUSER": postgres.ROLE,
        "PGDATABASE": postgres.ROLE,
    }
    subprocess.run([sys.executable, "-c", DJANGO_CLIENT_SCRIPT], env=environment, check=True)
    command = [sys.executable, EXAMPLES / "outbox_app.py", "worker"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as worker:
        try:
            order_ids = [worker.stdout.readline().split()[-1] for _ in range(3)]
        finally:
            worker.kill()
    assert order_ids == ["1", "2", "99"]
    assert cluster.run_sql("select is_confirmed from shop_order") == [(True,), (True,)]
