"""TLS, the generated ACL file, restarts and dropped connections, on every topology."""

import contextlib
import functools

import pytest

import keyrail
from harness.calling import SyncProxy, get_outcome, wait_until
from harness.deployments.base import STABILIZE_TIMEOUT_SECONDS, extend_url, suspend_servers
from harness.deployments.sentinel import SERVICE
from harness.lanes import list_matrix_entries
from harness.servers import HOST
from keyrail.client.policy.acl import get_account_names, render_acl_file
from keyrail.doctor import examine

pytestmark = pytest.mark.topologies


@pytest.fixture(params=list_matrix_entries())
def matrix_entry(request):
    return request.param


@pytest.fixture
def connect_both(background_loop):
    """Returns a blocking and an asyncio client, so that one deployment tests both."""
    with contextlib.ExitStack() as stack:

        def connect_both(url, **options):
            options.setdefault("timeout", 10)
            asynchronous = SyncProxy(keyrail.connect_async(url, **options), background_loop)
            return [
                stack.enter_context(db) for db in (keyrail.connect(url, **options), asynchronous)
            ]

        yield connect_both


def fail_over(matrix_entry, deployment):
    if matrix_entry.topology != "standalone":
        deployment.promote("n") if matrix_entry.topology == "cluster" else deployment.promote()


def test_client_connects_to_every_node_over_tls(connect_both, matrix_entry):
    with matrix_entry.deploy(certified_for=HOST) as deployment:
        dbs = connect_both(deployment.url)
        assert [db.incr(key) for db in dbs for key in "nab"] == [1, 1, 1, 2, 2, 2]
        fail_over(matrix_entry, deployment)
        assert [db.incr("n") for db in dbs] == [3, 4]


def test_a_certificate_for_another_name_is_refused(connect_both, matrix_entry):
    deployment_options = {} if matrix_entry.topology == "standalone" else {"replicas": 0}
    with matrix_entry.deploy(certified_for="elsewhere.invalid", **deployment_options) as deployment:
        for db in connect_both(deployment.url):
            with pytest.raises(
                keyrail.ConnectionFailed, match="certificate was refused"
            ) as error_info:
                db.incr("n")
            assert error_info.value.outcome == "not_run"


def test_generated_acl_users_can_route_confirm_and_fail_over(connect_both, matrix_entry, tmp_path):
    passwords = {user: f"{user}-pw" for user in get_account_names("shop").values()}
    acl_path = tmp_path / "users.acl"
    text = render_acl_file("shop", passwords, server_version=matrix_entry.build.partition("-")[2])
    acl_path.write_text(text + "user harness on >pw ~* &* +@all\n")
    options = ["--aclfile", str(acl_path), "--masteruser", "replica", "--masterauth", "replica-pw"]
    auth_directives = [
        f"sentinel auth-user {SERVICE} sentinel",
        f"sentinel auth-pass {SERVICE} sentinel-pw",
    ]
    sentinel_options = (
        {"directives": auth_directives} if matrix_entry.topology == "sentinel" else {}
    )
    with matrix_entry.deploy(*options, account=("harness", "pw"), **sentinel_options) as deployment:
        url = extend_url(deployment.url, "shop-ordinary:shop-ordinary-pw")
        dbs = connect_both(url, namespace="shop")
        assert [db.incr("{n}") for db in dbs] == [1, 2]
        fail_over(matrix_entry, deployment)
        assert [db.incr("{n}") for db in dbs] == [3, 4]
        denied_entries = [
            entry
            for node in deployment.nodes
            for entry in deployment.send_command(node, "ACL", "LOG")
        ]
        assert [entry for entry in denied_entries if "shop-ordinary" in entry] == []
        with pytest.raises(keyrail.ServerError, match="NOPERM"):
            connect_both(url, namespace="other")[0].incr("n")
        report = examine(
            extend_url(deployment.url, "harness:pw"), accounts=list(passwords)[:4], timeout=10
        )
        expected_count = 0 if matrix_entry.build == "redis-6.2" else 4  # the check needs ACL DRYRUN
        assert sum(check.name == "account" for check in report.passed) == expected_count
        assert not {"account", "default-user"} & {check.name for check in report.findings}


@pytest.mark.lanes
def test_clients_reconnect_after_every_data_node_restarts(connect_both, matrix_entry):
    with matrix_entry.deploy("--appendonly", "yes", "--appendfsync", "always") as deployment:
        dbs = connect_both(deployment.url, timeout=30)
        assert [db.incr("n") for db in dbs] == [1, 2]
        for node in deployment.nodes:
            node.kill()
        for node in deployment.nodes:
            node.start()
        assert [db.incr("n") for db in dbs] == [3, 4]


@pytest.mark.lanes
def test_write_to_a_suspended_primary_is_unknown_and_not_resent(connect_both, matrix_entry):
    with matrix_entry.deploy() as deployment:
        primary = deployment.get_primary("n")
        for count, db in enumerate(connect_both(deployment.url, timeout=0.5), start=1):
            write = functools.partial(db.set, "n", count)
            wait_until(lambda write=write: get_outcome(write) == "ok", STABILIZE_TIMEOUT_SECONDS)
            with suspend_servers(primary), pytest.raises(keyrail.DeadlineExceeded) as error_info:
                db.incr("n")
            assert error_info.value.outcome == "unknown"
            deployment.send_command(primary, "CLIENT", "KILL", "TYPE", "normal")
            assert db.get("n") in (str(count), str(count + 1))
            assert (
                deployment.send_command(primary, "INFO", "commandstats")["cmdstat_incr"]["calls"]
                <= count
            )
