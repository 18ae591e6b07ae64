"""`CustomCommand`, tested with the vector set commands of Redis 8.8."""

import pytest

import keyrail
from harness.deployments.cluster import ClusterDeployment
from harness.proxies.fault_proxy import FaultProxy
from keyrail import CustomCommand, Policy
from keyrail.client.clients import get_core
from tests.commands.building import OPERATIONS

VADD, VSIM = CustomCommand("VADD", keys=0), CustomCommand("vsim", keys=[0])
VECTOR = ("VALUES", 2, 0.1, 0.9)


def permit_commands(db, *commands):
    return db.with_permit(keyrail.permit(*commands, reason="a test", ttl=600))


def test_a_custom_command_runs_in_the_namespace(connect, latest_redis_client):
    db = permit_commands(connect(latest_redis_client.url, namespace="shop"), VADD, VSIM)
    products = keyrail.Key("products", ttl=600)()
    assert db.raw(VADD, products, *VECTOR, "tea", returns=bool) is True
    with db.transaction() as transaction:
        similarity_result = transaction.raw(VSIM, "products", *VECTOR)
    assert similarity_result.result() == ["tea"]
    assert latest_redis_client.keys() == [b"shop:products"]
    assert latest_redis_client.ttl("shop:products") > 500


@pytest.mark.lanes
def test_a_custom_command_is_routed_by_its_declared_key():
    with ClusterDeployment(build="redis-8.8") as cluster, keyrail.connect(cluster.url) as db:
        db = permit_commands(db.with_timeout(10), VADD)
        for key in ["a", "b", "c"]:
            assert db.raw(VADD, key, *VECTOR, "tea", returns=bool)
            assert cluster.send_command(cluster.get_primary(key), "VCARD", key) == 1


@pytest.mark.parametrize(
    ("policy", "permitted_commands", "message"),
    [
        (Policy(), VSIM, "needs keyrail.permit"),
        (Policy(), CustomCommand("VADD", keys=1), "needs keyrail.permit"),
        (Policy(allow_write=False), VADD, "allow_write"),
        (Policy(allow_prefixes="app:"), VADD, "allow_prefixes"),
    ],
)
def test_permits_and_policy_are_enforced_for_custom_command(
    latest_redis_client, policy, permitted_commands, message
):
    with keyrail.connect(latest_redis_client.url, policy=policy) as db:
        with pytest.raises(keyrail.PolicyError, match=message):
            permit_commands(db, permitted_commands).raw(VADD, "products", *VECTOR, "tea")
        assert latest_redis_client.keys() == []


def test_a_custom_command_is_not_resent_after_a_lost_reply(
    connect, latest_redis_client, latest_redis
):
    with FaultProxy(latest_redis.port) as proxy:
        db = permit_commands(connect(proxy.url), VSIM)
        assert db.raw(VSIM, "products", *VECTOR) == []
        proxy.on_reply = lambda data: None
        with pytest.raises(keyrail.ConnectionFailed) as caught:
            db.raw(VSIM, "products", *VECTOR)
        assert caught.value.outcome == "unknown"
        assert proxy.requests.count(b"VSIM") == 2


def test_custom_command_unknown_to_server_has_outcome_not_run(db):
    throttle = CustomCommand("CL.THROTTLE", keys=0)
    with pytest.raises(keyrail.Error, match=r"CL\.THROTTLE") as caught:
        permit_commands(db, throttle).raw(throttle, "user:1", 15, 30, 60)
    assert caught.value.outcome == "not_run"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (1, "a n:b c d"),
        ([3, 0, 0], "n:a b c n:d"),
        (slice(None), "n:a n:b n:c n:d"),
        (slice(0, None, 2), "n:a b n:c d"),
        (slice(1, -1), "a n:b n:c d"),
        (slice(0, 2), "n:a n:b c d"),
    ],
)
def test_exactly_the_declared_arguments_get_the_namespace(keys, expected):
    command = CustomCommand("X.Y", keys=keys)
    guard = get_core(permit_commands(keyrail.connect("memory://", namespace="n"), command)).guard
    assert guard.prepare_call(OPERATIONS.raw(command, *"abcd")).args == (b"X.Y", *expected.split())


@pytest.mark.parametrize("keys", [2, [0, 2], slice(2, None), slice(1, -1)])
def test_call_without_a_declared_key_raises_argument_error(keys):
    with pytest.raises(keyrail.ArgumentError, match="every key index declared in keys"):
        OPERATIONS.raw(CustomCommand("X.Y", keys=keys), "a", "b")


@pytest.mark.parametrize("options", [{"namespace": "n"}, {"policy": Policy(allow_prefixes="n")}])
def test_keyless_custom_command_is_rejected_under_namespace_or_prefixes(options):
    command = CustomCommand("X.FLUSH", keys=[])
    with pytest.raises(keyrail.PolicyError, match="declares no keys"):
        permit_commands(keyrail.connect("memory://", **options), command).raw(command)


@pytest.mark.parametrize("name", ["flushall", "CONFIG", "GET", "CONFIG SET", "CONFIG|SET", "", 1])
def test_custom_command_with_catalog_name_is_rejected(name):
    with pytest.raises(keyrail.ConfigError):
        CustomCommand(name, keys=0)


@pytest.mark.parametrize("keys", [-1, "products", None, True, slice(-1, None), slice(0, 2, 0)])
def test_invalid_key_indexes_raise_config_error(keys):
    with pytest.raises(keyrail.ConfigError, match="keys"):
        CustomCommand("VADD", keys=keys)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda db: keyrail.permit("VADD", reason="a test", ttl=60),
        lambda db: keyrail.permit("VADD", keys=[0], reason="a test", ttl=60),
        lambda db: db.raw("VADD", "products"),
        lambda db: permit_commands(db, VADD).raw("VADD", "products"),
    ],
)
def test_unknown_command_error_contains_executable_example(latest_redis_client, attempt):
    with keyrail.connect(latest_redis_client.url, namespace="shop", timeout=10) as db:
        with pytest.raises((keyrail.ConfigError, keyrail.PolicyError)) as caught:
            attempt(db)
        example = caught.value.reason.rpartition(": ")[2]
        exec(example, {"keyrail": keyrail, "db": db, "key": "products", "args": (*VECTOR, "tea")})
    assert latest_redis_client.keys() == [b"shop:products"]
