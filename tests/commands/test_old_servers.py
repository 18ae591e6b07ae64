"""On an older server, an operation either succeeds or raises UnsupportedError before it is sent."""

import pytest
import redis

import keyrail
from harness import servers
from tests.commands import cases, steps

SINCE_7_2 = {"zrank_with_score", "zrevrank_with_score"}
SINCE_7_0 = {
    *("lmpop", "blmpop", "zmpop", "bzmpop", "sintercard", "zintercard"),
    *("expiretime", "pexpiretime", "spublish"),
    *("bitcount", "bitpos", "xadd_if_exists", "xgroup_setid"),  # only with a later option
}
REFUSED_OPERATIONS = {"redis-6.2": SINCE_7_0 | SINCE_7_2, "redis-7.0": SINCE_7_2}


@pytest.fixture(scope="module", params=REFUSED_OPERATIONS)
def build(request):
    return request.param


@pytest.fixture(scope="module")
def server_process(build):
    with servers.create_real_server(build=build) as server:
        yield server


@pytest.fixture
def old_server(server_process):
    """A redis-py client of the flushed server, with the server's `url` as an attribute."""
    with redis.Redis(port=server_process.port) as client:
        client.flushall()
        client.url = server_process.url
        yield client


def check_old_server(connect, build, url, reference_url, count_writes):
    unsupported_operations = set()
    for title, case in cases.SINCE_7_2.items():
        db = connect(url, namespace=title)
        reference = connect(reference_url, namespace=title)  # skips the refused steps too
        for step in case:
            write_count = count_writes()
            try:
                result = step.call(db, steps.to_plain)
            except keyrail.UnsupportedError as error:
                outcome_and_write_count = error.outcome, count_writes()
                assert outcome_and_write_count == ("not_run", write_count), step
                unsupported_operations.add(step.operation)
                continue
            expected = step.call(reference, steps.to_plain)
            if build == "redis-6.2" and step.operation == "xautoclaim":
                assert db.xack(*step.args[:2], *expected.deleted) == 1  # it leaves them pending
                expected = expected._replace(deleted=[])
            case_expected = steps.map_leaves(step.expected, steps.to_plain)
            assert result == expected or steps.is_strict_match(result, case_expected), step
    assert unsupported_operations == REFUSED_OPERATIONS[build]


@pytest.mark.parametrize("protocol", [2, 3])
def test_every_operation_succeeds_or_raises_unsupported_before_any_write(
    connect, build, old_server, real_redis, redis_py_client, protocol
):
    def count_writes():
        return old_server.info("persistence")["rdb_changes_since_last_save"]

    url = f"{old_server.url}?protocol={protocol}"
    check_old_server(connect, build, url, real_redis.url, count_writes)


def test_key_family_ttl_is_applied_in_every_call_mode(connect, old_server):
    db, counter = connect(old_server.url), keyrail.Key("counter:{id}", int, ttl=600)
    assert db.incr(counter(id=1)) == 1
    for index, open_block in enumerate([db.batch, db.transaction, lambda: db.transaction("k")], 2):
        with open_block() as batch:
            count = batch.incr(counter(id=index))
        assert count.result() == 1
    assert all(500 < old_server.ttl(f"counter:{index}") <= 600 for index in range(1, 5))
    db.expire(counter(id=1), 100)
    assert db.incr(counter(id=1)) == 2
    assert db.ttl(counter(id=1)) <= 100


@pytest.mark.parametrize("conditions", ["nx", "xx", "gt", "lt", "xx gt", "xx lt"])
def test_expiry_conditions_match_a_current_server(
    old_server, real_redis, redis_py_client, conditions
):
    def collect_results(db):
        for initial_ttl in ("absent", None, 1000, 3000):
            for operation, time in [
                (db.expire, 2000),
                (db.expireat, db.admin.time().timestamp() + 2000),
            ]:
                db.delete("k")
                if initial_ttl != "absent":
                    db.set("k", "v", initial_ttl)
                is_applied = operation("k", time, **dict.fromkeys(conditions.split(), True))
                yield is_applied, round(db.ttl("k"), -3)

    with (
        keyrail.connect(old_server.url, timeout=10) as db,
        keyrail.connect(real_redis.url, timeout=10) as reference,
    ):
        assert list(collect_results(db)) == list(collect_results(reference))


def test_lock_acquires_extends_and_releases_on_old_server(connect, old_server):
    db = connect(old_server.url)
    with db.lock("job") as first_lock:
        token = first_lock.token
        first_lock.extend()
        assert not db.lock("job").acquire(0)
    with db.lock("job") as second_lock:
        assert second_lock.token > token


def test_stream_diagnostics_have_none_for_fields_that_the_server_lacks(connect, build, old_server):
    db = connect(old_server.url)
    db.xadd("stream", {"field": "value"}, 1)
    db.xgroup_create("stream", "group", 0)
    db.xreadgroup("group", "ann", {"stream": ">"})
    expected_count = None if build == "redis-6.2" else 1
    assert db.admin.xinfo_stream("stream").entries_added == expected_count
    assert db.admin.xinfo_groups("stream")[0].entries_read == expected_count
    assert db.admin.xinfo_consumers("stream", "group")[0].inactive is None


@pytest.mark.parametrize("build", ["redis-6.2"], indirect=True)
@pytest.mark.parametrize(
    "action",
    [
        lambda db: db.getset("k", "v", nx=True),
        lambda db: db.xgroup_create("k", "group", mkstream=True, entries_read=1),
        lambda db: db.admin.info("server", "memory"),
        lambda db: db.evalsha(keyrail.Script("return 1", read_only=True)),
    ],
)
def test_redis_7_0_options_raise_unsupported_error_on_6_2(connect, old_server, action):
    with pytest.raises(keyrail.UnsupportedError) as caught:
        action(connect(old_server.url))
    assert (caught.value.outcome, old_server.keys()) == ("not_run", [])


@pytest.mark.parametrize(
    "action",
    [
        lambda db: db.xadd("k", {"field": "value"}, maxlen=100, ref_policy="ACKED"),
        lambda db: db.xtrim("k", 100, ref_policy="ACKED"),
        lambda db: db.bitop("DIFF", "k", "first", "second"),
    ],
)
def test_unsupported_redis_8_2_option_fails_the_whole_transaction(db, action):
    with pytest.raises(keyrail.UnsupportedError, match=r"8\.2") as caught:
        action(db)
    assert caught.value.outcome == "not_run"
    with db.transaction() as transaction:
        pending_results = [transaction.set("other", 1), action(transaction)]
    for pending_result in pending_results:
        pytest.raises(keyrail.UnsupportedError, pending_result.result)
    assert not db.exists("k", "other")
