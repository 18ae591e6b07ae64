"""Tests of the checks, report and exit status of `keyrail doctor`."""

import json

import pytest

from harness.calling import wait_until
from harness.deployments.base import StandaloneDeployment, extend_url
from harness.deployments.cluster import ClusterDeployment
from harness.deployments.sentinel import SentinelDeployment
from harness.servers import HOST
from keyrail.catalog import COMMAND_SPECS
from keyrail.cli import app
from keyrail.client.policy.acl import get_account_names, render_acl_file

pytestmark = pytest.mark.topologies


@pytest.fixture
def doctor(capsys):
    def run_doctor(*args):
        with pytest.raises(SystemExit) as exit_info:
            app(["doctor", "--timeout", "10", *args])
        output = capsys.readouterr()
        return exit_info.value.code, json.loads(output.out) if "--json" in args else "".join(output)

    return run_doctor


def get_check_names(checks):
    return {check["name"] for check in checks}


def test_misconfigured_server_reports_each_finding_with_a_fix(doctor):
    with StandaloneDeployment("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru") as server:
        status, report = doctor(server.url, "--json")
        assert (status, report["topology"], report["version"][:3]) == (1, "standalone", "7.4")
        assert "HASH_FIELD_EXPIRATION" in report["capabilities"]
        assert report["nodes"][0]["latency_ms"] > 0
        assert get_check_names(report["findings"]) == {"eviction", "default-user", "account"}
        assert "no account named typo" in doctor(server.url, "--account", "typo")[1]
        status, table = doctor(server.url)
        assert status == 1
        assert all(check["fix"] and check["fix"] in table for check in report["findings"])
        command_stats = server.send_command(server.nodes[0], "INFO", "commandstats")
        assert not any(
            COMMAND_SPECS[name[8:].upper().replace("|", " ")].is_write for name in command_stats
        )
        server.send_command(server.nodes[0], "ACL", "SETUSER", "default", "-info")
        assert get_check_names(doctor(server.url, "--json")[1]["not_checked"]) == {
            "eviction",
            "replicas",
        }


def test_hardened_server_has_no_findings_and_reports_denied_checks_as_not_checked(doctor, tmp_path):
    passwords = dict.fromkeys(get_account_names("shop").values(), "hunter2")
    (file := tmp_path / "users.acl").write_text(render_acl_file("shop", passwords))
    with StandaloneDeployment("--aclfile", str(file)) as server:
        status, report = doctor(extend_url(server.url, "shop-ordinary:hunter2"), "--json")
        assert (status, report["findings"], get_check_names(report["not_checked"])) == (
            0,
            [],
            {"account"},
        )
        status, text = doctor(extend_url(server.url, "shop-ordinary:hunter3"))
        assert (status, "refused the user name" in text, "hunter" in text) == (2, True, False)


def test_min_replicas_is_checked_on_every_data_node(doctor):
    with SentinelDeployment(
        "--min-replicas-to-write", "1", "--min-replicas-max-lag", "1"
    ) as deployment:
        assert "min-replicas" not in get_check_names(
            doctor(deployment.url, "--json")[1]["findings"]
        )
        deployment.send_command(
            replica := deployment.replicas[0], "CONFIG", "SET", "min-replicas-to-write", 0
        )
        for url in (deployment.url, deployment.primary.url):
            findings = {check["name"]: check for check in doctor(url, "--json")[1]["findings"]}
            assert findings["min-replicas"]["nodes"] == [f"{HOST}:{replica.port}"]
        for node in deployment.nodes:
            deployment.send_command(node, "ACL", "SETUSER", "default", "-config", "-wait")
        report = doctor(deployment.url, "--json")[1]
        assert "min-replicas" in get_check_names(report["not_checked"])
        assert "confirmation" in get_check_names(report["findings"])
        status, text = doctor(extend_url(deployment.url, "nobody:hunter2"))
        assert (status, "refused the user name" in text, "hunter" in text) == (2, True, False)
        deployment.send_command(replica, "ACL", "SETUSER", "default", ">other")
        findings = {
            check["name"]: check for check in doctor(deployment.url, "--json")[1]["findings"]
        }
        assert "same accounts" in findings["reachable"]["fix"]


def test_cluster_report_lists_an_unreachable_node(doctor):
    with ClusterDeployment() as cluster:
        cluster.nodes[-1].kill()
        wait_until(lambda: not cluster.send_command(cluster.nodes[2], "ROLE")[2])
        report = doctor(cluster.url, "--json")[1]
        roles = sorted(node["role"] for node in report["nodes"])
        assert roles == ["primary"] * 3 + ["replica"] * 2 + ["unreachable"]
        assert {"reachable", "confirmation", "min-replicas"} <= get_check_names(report["findings"])
        assert get_check_names(doctor(cluster.nodes[0].url, "--json")[1]["findings"]) == {"url"}
        for node in cluster.get_running_nodes():
            cluster.send_command(node, "ACL", "SETUSER", "default", "-cluster|nodes")
        report = doctor(cluster.url, "--json")[1]
        assert get_check_names(report["not_checked"]) == {"replicas"}
        assert any("forbids CLUSTER NODES" in check["detail"] for check in report["findings"])


def test_version_below_the_minimum_is_a_finding(doctor, proxy):
    proxy.on_reply = lambda data: data.replace(b"7.4.", b"6.0.")
    assert "version" in get_check_names(doctor(proxy.url, "--json")[1]["findings"])


def test_exit_status_is_2_for_unreachable_server_and_0_for_memory_url(doctor, proxy):
    proxy.refuse_connections()
    status, report = doctor(proxy.url, "--json")
    assert (status, "could not connect" in report["error"]) == (2, True)
    assert doctor("memory://doctor")[0] == 0
