"""Tests of the files that `keyrail acl` generates, loaded into real servers."""

import json
import stat
import subprocess
import sys

import pytest
import redis

import keyrail
from harness.calling import wait_until
from harness.deployments.cluster import ClusterDeployment
from harness.deployments.sentinel import SERVICE, SentinelDeployment
from harness.servers import HOST, create_real_server
from keyrail import Access
from keyrail.catalog import COMMAND_SPECS
from keyrail.cli import app

NEWER_CAPABILITIES = ["STREAM_ACKNOWLEDGE_DELETE", "stream_negative_acknowledge"]
BUILDS = [
    "redis-7.4",
    *(pytest.param(build, marks=pytest.mark.lanes) for build in ("redis-8.8", "valkey-9.1")),
]
ADMIN_LOGIN = ("examiner", "examiner")
LEVELS = ["ordinary", "advanced", "raw", "admin"]
# Listed explicitly, so that a mistake in the catalog's access column fails a test.
REQUIRED_COMMANDS = {
    "everyone": "PING,HELLO,SELECT,CLIENT SETINFO,ROLE,INFO,WAIT,ASKING,CLUSTER SLOTS,COMMAND INFO"
    ",MULTI,EXEC,WATCH",
    "ordinary": "GET,SET,PEXPIRE,PUBLISH,SUBSCRIBE,XGROUP CREATE,SCAN,HSET,BLPOP,CLIENT TRACKING",
    "advanced": "GET,MULTI,EXEC,WATCH,UNWATCH,EVAL,EVALSHA_RO,SCRIPT LOAD,FCALL",
    "raw": "GET,MULTI,SMEMBERS,SORT,SORT_RO",
    "admin": "OBJECT ENCODING,XINFO STREAM,SLOWLOG GET,CLIENT LIST,FUNCTION LOAD,PUBSUB NUMSUB",
}
FORBIDDEN_COMMANDS = {
    "everyone": "FLUSHALL,FLUSHDB,KEYS,DEBUG,SHUTDOWN,CONFIG SET,CONFIG GET,MONITOR,ACL SETUSER",
    "ordinary": "EVAL,SMEMBERS,SLOWLOG GET",
    "advanced": "SMEMBERS,SORT,FUNCTION LOAD",
    "raw": "CLIENT LIST,FUNCTION LOAD",
    "admin": "GET,HGET,SET,EVAL,PUBLISH,SCAN,FUNCTION DELETE",
}


class AclAccounts:
    def __init__(self, directory, *options):
        password_file = directory / "passwords.json"
        command = [sys.executable, "-m", "keyrail", "acl", "--namespace", "shop"]
        self.text = subprocess.check_output(
            [*command, "--passwords", password_file, *options], text=True
        )
        self.passwords = json.loads(password_file.read_text())
        self.file = directory / "users.acl"
        self.file.write_text(self.text + "user examiner on >examiner ~* &* +@all\n")

    def create_server(self, *options, build="redis-7.4"):
        return create_real_server("--aclfile", str(self.file), *options, build=build)

    def build_url(self, server, level):
        return f"redis://shop-{level}:{self.passwords[f'shop-{level}']}@{HOST}:{server.port}"

    def build_credentials(self):
        logins = {
            Access(level): (f"shop-{level}", self.passwords[f"shop-{level}"]) for level in LEVELS
        }
        return {level: lambda login=login: login for level, login in logins.items()}

    def connect(self, url):
        return keyrail.connect(
            url, namespace="shop", credentials=self.build_credentials(), timeout=10
        )


def connect_admin(server):
    return redis.Redis(
        port=server.port,
        username="examiner",
        password="examiner",
        decode_responses=True,
        protocol=2,
    )


@pytest.fixture(scope="module")
def shop_accounts(tmp_path_factory):
    return AclAccounts(tmp_path_factory.mktemp("acl"), "--pattern", "orders.*")


@pytest.fixture(scope="module")
def server(shop_accounts):
    with shop_accounts.create_server() as server:
        yield server


def get_permissions(server, user):
    """Return, for each of the server's commands, whether ACL DRYRUN allows it for `user`."""
    connection = connect_admin(server).connection_pool.make_connection()

    def send_command(*args):
        connection.send_command(*args)
        return connection.read_response()

    entries = [
        subcommand for entry in send_command("COMMAND") for subcommand in entry[9] or [entry]
    ]
    permissions = {}
    for name, arity, *_ in entries:
        name_parts = name.upper().split("|")
        result = send_command(
            "ACL", "DRYRUN", user, *name_parts, *["1"] * (abs(arity) - len(name_parts))
        )
        permissions[" ".join(name_parts)] = (
            "permissions to run" not in result
        )  # a key denial differs
    return permissions


def assert_exact_permissions(server, missing_commands=()):
    for index, level in enumerate(LEVELS):
        permissions = get_permissions(server, f"shop-{level}")
        levels = ["admin"] if level == "admin" else LEVELS[: index + 1]
        expected_commands = {
            name
            for name, spec in COMMAND_SPECS.items()
            if spec.is_internal or spec.access in levels
        }
        expected_commands = (
            expected_commands | {"RESET"}
        ) & permissions.keys()  # no ACL can forbid RESET
        granted_commands = {name for name, result in permissions.items() if result}
        assert (level, granted_commands) == (level, expected_commands - set(missing_commands))
        assert (
            set(f"{REQUIRED_COMMANDS['everyone']},{REQUIRED_COMMANDS[level]}".split(","))
            <= granted_commands
        )
        assert (
            not set(f"{FORBIDDEN_COMMANDS['everyone']},{FORBIDDEN_COMMANDS[level]}".split(","))
            & granted_commands
        )


def test_each_account_has_exactly_the_commands_of_its_access_level(server):
    assert_exact_permissions(server)


@pytest.mark.lanes
@pytest.mark.parametrize("build", ["redis-7.2", "redis-8.8", "valkey-9.1"])
def test_acl_file_grants_the_same_commands_on_other_server_versions(shop_accounts, build):
    with shop_accounts.create_server(build=build) as server:
        assert_exact_permissions(server, missing_commands=["XACKDEL", "XDELEX", "XNACK"])


@pytest.mark.lanes
def test_newer_commands_are_granted_by_capability(tmp_path):
    options = [argument for name in NEWER_CAPABILITIES for argument in ("--capability", name)]
    with AclAccounts(tmp_path, *options).create_server(build="redis-8.8") as server:
        assert_exact_permissions(server)


def test_every_enabled_account_requires_a_password(shop_accounts, server):
    for password in (None, "any"):
        with pytest.raises(redis.AuthenticationError):
            redis.Redis(port=server.port, password=password, retry=None).ping()
    for rules in connect_admin(server).acl_list():
        assert "nopass" not in rules
        assert (" off " if rules.startswith("user default") else " #") in rules
    assert not any(password in shop_accounts.text for password in shop_accounts.passwords.values())


@pytest.mark.parametrize("level", LEVELS[:3])
def test_account_is_denied_keys_and_channels_outside_its_namespace(
    connect, shop_accounts, server, level
):
    db = connect(shop_accounts.build_url(server, level), namespace="shopping")
    for call in (lambda: db.get("k"), lambda: db.publish("news", "x")):
        with pytest.raises(keyrail.ServerError) as exc_info:
            call()
        assert (exc_info.value.code, exc_info.value.outcome) == ("NOPERM", "not_run")


def test_permit_does_not_override_the_acl(connect, shop_accounts, server):
    db = connect(shop_accounts.build_url(server, "advanced"), namespace="shop")
    with pytest.raises(keyrail.ServerError, match="NOPERM"):
        db.with_permit(keyrail.permit("SMEMBERS", reason="test", ttl=60)).raw("SMEMBERS", "k")


def test_ifeq_is_denied_for_ordinary_account_and_error_describes_the_fix(
    connect, shop_accounts, server
):
    def run_transaction():
        with db.transaction() as transaction:
            transaction.set("status", "published")
            transaction.delete("status", ifeq="published")

    db = connect(shop_accounts.build_url(server, "ordinary"), namespace="shop")
    db.set("status", "draft")
    with pytest.raises(keyrail.ServerError, match=r"not run EVALSHA.*ifeq=.*advanced") as exc_info:
        db.set("status", "published", ifeq="draft")
    assert (exc_info.value.code, exc_info.value.outcome) == ("NOPERM", "not_run")
    with pytest.raises(keyrail.ServerError, match="ifeq="):
        run_transaction()
    with db.transaction(watch="status") as transaction:
        previous_value = transaction.getset("status", "reviewed")
    assert previous_value.result() == "draft"
    advanced_db = connect(shop_accounts.build_url(server, "advanced"), namespace="shop")
    assert advanced_db.delete("status", ifeq="reviewed") == 1


def test_ordinary_account_allows_typed_keys_and_subscriptions(connect, shop_accounts, server):
    db = connect(
        shop_accounts.build_url(server, "ordinary") + "/2?client_name=web", namespace="shop"
    )
    cart = keyrail.Key("cart:{id}", ttl=60)(id=1)
    db.hset(cart, "f", "v")
    assert db.ttl(cart) > 0
    assert "HASH_FIELD_EXPIRATION" in shop_accounts.connect(server.url).capabilities
    with db.psubscribe("orders.*") as orders:
        db.publish("orders.new", "1")
        assert orders.get(10).data == "1"


@pytest.mark.parametrize("watch", [None, "from"])
def test_the_ordinary_account_runs_transactions(connect, shop_accounts, server, watch):
    db = connect(shop_accounts.build_url(server, "ordinary"), namespace="shop")
    db.mset({"from": 100, "to": 0})
    with db.transaction(watch=watch) as transaction:
        results = [transaction.decrby("from", 30), transaction.incrby("to", 30)]
    assert [result.result() for result in results] == [70, 30]


@pytest.mark.lanes
@pytest.mark.parametrize("version", ["6.2", "7.0"])
def test_older_server_loads_the_file_for_its_version(tmp_path, version):
    accounts = AclAccounts(tmp_path, "--server-version", version)
    with (
        accounts.create_server(build=f"redis-{version}") as server,
        accounts.connect(server.url) as db,
    ):
        counter = keyrail.Key("counter:{id}", int, ttl=600)(id=1)
        assert (db.incr(counter), db.hset("hash", "field", "value")) == (1, 1)
        assert 0 < db.ttl(counter) <= 600
        assert db.admin.object_encoding(counter) == "int"
        with pytest.raises(redis.exceptions.NoPermissionError):
            redis.Redis.from_url(accounts.build_url(server, "admin")).set("shop:key", 1)


@pytest.mark.parametrize("protocol", [2, 3])
def test_cache_tracking_and_lock_cause_no_acl_denial(shop_accounts, server, protocol):
    admin_client = connect_admin(server)
    admin_client.acl_log_reset()
    url = f"{shop_accounts.build_url(server, 'advanced')}?protocol={protocol}"
    policy = keyrail.Policy(allow_prefixes="shop:", strict=True)
    db = keyrail.connect(url, namespace="shop", policy=policy, timeout=10)
    with db, db.lock("job"), keyrail.Cache(db, local=10) as cache:
        users = cache.region(f"users{protocol}", str, ttl=60, tags=["all"])
        assert [users.get(1, lambda _, value=value: value) for value in "ab"] == ["a", "a"]
        wait_until(
            lambda: any("t" in client_info["flags"] for client_info in admin_client.client_list())
        )
        users.put(1, "c", revision=1)
        assert users.get_many([1, 2], lambda ids: dict.fromkeys(ids, "d")) == {1: "c", 2: "d"}
        users.invalidate(2)
        cache.invalidate_tag("all")
        assert users.get(1, lambda _: "e") == "e"
    assert admin_client.acl_log() == []


def test_each_access_level_can_have_its_own_account(connect, shop_accounts, server):
    admin_client = connect_admin(server)
    admin_client.acl_log_reset()
    db = connect(
        f"{server.url}?client_name=levels",
        namespace="shop",
        credentials=shop_accounts.build_credentials(),
    )
    db = db.with_permit(keyrail.permit("SMEMBERS", reason="test", ttl=60))
    db.sadd("s", "m")
    db.blpop("none", 0.01)
    with db.transaction() as transaction:
        transaction.raw("SMEMBERS", "s")
        transaction.eval("return 1", 0)
    with db.transaction(watch="s") as transaction:
        transaction.scard("s")
    with db.lock("levels"):
        assert db.admin.acl_whoami() == "shop-admin"
    users = [
        client_info["user"]
        for client_info in admin_client.client_list()
        if client_info["name"] == "levels"
    ]
    assert {user.removeprefix("shop-") for user in users} == set(LEVELS)
    assert [(lane.lane, lane.access) for lane in db.pool_stats()] == [
        ("admin", "admin"),
        ("blocking", "ordinary"),
        ("regular", "advanced"),
        ("regular", "ordinary"),
        ("regular", "raw"),
        ("transaction", "advanced"),
    ]
    assert admin_client.acl_log() == []


def test_transaction_writes_persist_after_aof_replay(shop_accounts):
    server = shop_accounts.create_server("--appendonly", "yes", "--appendfsync", "always")
    with server, shop_accounts.connect(server.url) as db:
        with db.transaction() as transaction:
            transaction.mset({"a": 1})
            transaction.mset({"b": 2})
        server.kill()
        server.start()
        assert db.mget(["a", "b"]) == ["1", "2"]


def create_replicated_deployment(shop_accounts, deployment_class, build, **options):
    replication_auth_arguments = [
        "--masteruser",
        "replica",
        "--masterauth",
        shop_accounts.passwords["replica"],
    ]
    return deployment_class(
        "--aclfile",
        str(shop_accounts.file),
        *replication_auth_arguments,
        build=build,
        account=ADMIN_LOGIN,
        **options,
    )


def exercise_all_access_levels(db):
    """Run commands of each access level, and return the admin commands of each primary."""
    loader = db.with_permit(keyrail.permit("FUNCTION LOAD", reason="test", ttl=60))
    library = "#!lua name=l\nredis.register_function('f', function() return 1 end)"
    loader.admin.function_load(library, replace=True)
    assert "HASH_FIELD_EXPIRATION" in db.capabilities
    for key in "abcdef":
        assert db.fcall(keyrail.Function("f", int), [key]) == 1
        initial_count = int(db.get(key) or 0)
        assert (
            db.watch(key, lambda transaction, key=key: transaction.incr(key)).result()
            == initial_count + 1
        )
        assert db.admin.object_encoding(key) == "int"
    return db.admin_by_primary()


@pytest.mark.parametrize("build", BUILDS)
def test_accounts_cause_no_acl_denial_in_a_cluster(shop_accounts, build):
    with (
        create_replicated_deployment(shop_accounts, ClusterDeployment, build) as cluster,
        shop_accounts.connect(cluster.url) as db,
    ):
        admins = exercise_all_access_levels(db)
        assert sorted(admin.info()["tcp_port"] for admin in admins.values()) == sorted(
            node.port for node in cluster.get_primaries()
        )
        assert sum(admin.dbsize() for admin in admins.values()) == 6
        with pytest.raises(keyrail.Error, match="slot") as exc_info:
            db.watch("a", lambda transaction: transaction.incr("b"))
        assert (exc_info.value.outcome, db.get("b")) == ("not_run", "1")
        assert cluster.count_calls("wait") > 0
        assert [cluster.send_command(node, "ACL", "LOG") for node in cluster.nodes] == [[]] * 6


@pytest.mark.lanes
@pytest.mark.parametrize("case", ["redis-7.4", "redis-8.8", "valkey-9.1", "valkey-9.1 COORDINATED"])
def test_accounts_cause_no_acl_denial_during_sentinel_failover(shop_accounts, case):
    build, *failover_args = case.split()
    auth_directives = [f"sentinel auth-user {SERVICE} sentinel"]
    auth_directives.append(f"sentinel auth-pass {SERVICE} {shop_accounts.passwords['sentinel']}")
    deployment = create_replicated_deployment(
        shop_accounts, SentinelDeployment, build, directives=auth_directives
    )
    with deployment, shop_accounts.connect(deployment.url) as db:
        count_before_failover = exercise_all_access_levels(db)
        deployment.promote(*failover_args)
        deployment.wait_until_stable()
        assert exercise_all_access_levels(db).keys() != count_before_failover.keys()
        (former_primary,) = count_before_failover.values()
        pytest.raises(keyrail.ConnectionFailed, former_primary.info)
        assert [deployment.send_command(node, "ACL", "LOG") for node in deployment.nodes] == [
            [],
            [],
        ]


def run_acl_command(capfd, *options):
    app(["acl", *options], result_action="return_value")
    return capfd.readouterr()


def test_passwords_are_kept_between_runs(tmp_path, capfd):
    password_file = tmp_path / "passwords.json"
    password_file.write_bytes('\ufeff{"replica": "sécret"}\r\n'.encode())
    first_output = run_acl_command(capfd, "--namespace", "a", "--passwords", str(password_file))
    assert (
        run_acl_command(capfd, "--namespace", "a:", "--passwords", str(password_file))
        == first_output
    )
    assert json.loads(password_file.read_bytes())["replica"] == "sécret"
    assert (stat.S_IMODE(password_file.stat().st_mode), first_output.err) == (0o600, "")


def test_glob_characters_in_namespace_are_escaped(tmp_path, capfd):
    output = run_acl_command(capfd, "--namespace", "é*")
    (file := tmp_path / "users.acl").write_text(output.out)
    account = tuple(output.err.splitlines()[1].split())
    with create_real_server("--aclfile", str(file)) as server:
        assert keyrail.connect(server.url, namespace="é*", credentials=lambda: account).set("k", 1)
        with pytest.raises(keyrail.ServerError, match="NOPERM"):
            keyrail.connect(server.url, namespace="éa", credentials=lambda: account).get("k")


@pytest.mark.parametrize(
    "options",
    [
        ["--namespace", "a +@all"],
        ["--namespace", "a\nuser"],
        ["--namespace", ""],
        ["--namespace", "a", "--pattern", "x allkeys"],
        ["--namespace", "a", "--capability", "MAGIC"],
        ["--namespace", "a", "--passwords", __file__],
    ],
)
def test_invalid_options_exit_without_printing_a_file(capfd, options):
    with pytest.raises(SystemExit, match="keyrail acl: "):
        run_acl_command(capfd, *options)
    assert capfd.readouterr().out == ""
