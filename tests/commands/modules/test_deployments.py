"""Command specs, capabilities, ACL accounts and topologies, with and without the modules."""

import functools
import re
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import redis

import keyrail
from harness import modules
from harness.deployments.cluster import ClusterDeployment
from harness.deployments.sentinel import SentinelDeployment
from keyrail.catalog import COMMAND_SPECS
from keyrail.client.policy.acl import get_account_names, render_acl_file
from keyrail.client.registry import GROUPS, iterate_operations
from keyrail.commands.base.command import Command
from keyrail.extensions import COUNT, HashIndex, TagField
from tests.commands.modules import test_json, test_probabilistic

DOCS = Path(__file__).parents[3] / "docs"
INDEX = HashIndex("all", "h:", [TagField("t")])
MODULE_SPECS = [spec for name, spec in COMMAND_SPECS.items() if "." in name and spec.capability]
EXTENSIONS = ["json", "search", "timeseries", "bloom", "cuckoo", "count_min", "top_k", "t_digest"]
WRITES = {
    "JSON": lambda db: db.json.set("j", "$", 1),
    "SEARCH": lambda db: db.search.create(INDEX),
    "TIME_SERIES": lambda db: db.timeseries.add("t", 1, 1, retention=9, labels={"a": "b"}),
    "PROBABILISTIC": lambda db: db.bloom.add("b", "x"),
}
requires_local_servers = pytest.mark.skipif(
    bool(modules.URL), reason="KEYRAIL_MODULES_URL names the server"
)


def test_catalog_specs_match_module_command_info(execute_command):
    entries = execute_command("COMMAND", "INFO", *(spec.name for spec in MODULE_SPECS))
    for spec, (_, _, flags, first_key_index, *_) in zip(MODULE_SPECS, entries, strict=True):
        assert spec.is_write == ("write" in flags), spec
        if spec.family != "search":  # newer modules do not call an index a key
            assert first_key_index == min(
                spec.keys.find_indexes([spec.name, 1, 1, 1]), default=0
            ), spec


def test_every_operation_has_a_test():
    tests = "".join(path.read_text("utf-8") for path in Path(__file__).parent.glob("test_*.py"))
    names = {
        operation.__name__
        for group in EXTENSIONS
        for operation in iterate_operations(GROUPS[group])
    }
    assert names - set(re.findall(r"\.(\w+)[(,\]]", tests)) == set()


def test_module_capabilities_are_detected_from_the_server(create_client, real_redis):
    assert create_client().capabilities.available >= WRITES.keys()
    with keyrail.connect(real_redis.url, timeout=10) as plain_db:
        assert not plain_db.capabilities.available & WRITES.keys()
        for name, write in WRITES.items():
            with pytest.raises(keyrail.UnsupportedError, match=name) as caught:
                write(plain_db)
            assert caught.value.outcome == "not_run"


@pytest.mark.parametrize("protocol", [2, 3])
def test_built_in_server_supports_only_json_and_bloom(connect, keyrail_server_process, protocol):
    for url in ("memory://", f"{keyrail_server_process.url}?protocol={protocol}"):
        db = connect(url, namespace=uuid.uuid4().hex)
        get_group = functools.partial(getattr, db)
        test_json.test_document_operations_return_expected_results(get_group)
        test_json.test_element_operations_return_expected_results(get_group)
        test_json.test_typed_documents_round_trip(get_group, db)
        test_probabilistic.test_bloom_operations_return_expected_results(get_group)
        with pytest.raises(keyrail.UnsupportedError, match="PROBABILISTIC"):
            db.cuckoo.add("c", "x")
        with keyrail.connect(url, timeout=10) as blocking_db:
            assert blocking_db.capabilities.available & WRITES.keys() == {"JSON"}


def test_policy_is_enforced_for_module_commands(create_client, namespace):
    for write in WRITES.values():
        for policy in ({"allow_write": False}, {"allow_prefixes": "other:"}):
            with pytest.raises(keyrail.PolicyError):
                write(create_client(**policy))
    db = create_client(allow_prefixes=f"{namespace}:in:")
    for call in (
        lambda: db.json.mget(["in:a", "out"]),
        lambda: db.json.mset({"in:a": 1, "out": 1}),
        lambda: db.timeseries.madd([("in:a", 1, 1), ("out", 1, 1)]),
        lambda: db.count_min.merge("in:a", ["in:b", "out"]),
        lambda: db.t_digest.merge("in:a", ["in:b", "out"]),
        lambda: db.run(Command(COMMAND_SPECS["TS.ADD"], ("in:a", 1, 1), int)),
        lambda: db.run(Command(COMMAND_SPECS["FT.CREATE"], ("in:a", "SCHEMA", "t", "TEXT"), bool)),
    ):
        with pytest.raises(keyrail.PolicyError):
            call()


def test_transaction_accepts_module_commands(db):
    with db.transaction() as transaction:
        results = [write(transaction) for write in WRITES.values()]
    assert [pending_result.result() for pending_result in results] == [True, True, 1, True]


@requires_local_servers
def test_queries_in_another_database_do_not_return_database_0_results(modules_url, namespace):
    with (
        keyrail.connect(modules_url, namespace=namespace) as db0,
        keyrail.connect(f"{modules_url}/1", namespace=namespace) as db1,
    ):
        db0.search.create(INDEX)
        with pytest.raises(keyrail.UnsupportedError, match="database 0"):
            db1.search.count(INDEX)
        WRITES["TIME_SERIES"](db0)
        db1.timeseries.create("t", retention=9, labels={"a": "other"})
        assert db1.timeseries.mget({"a": "b"}) == {}


@requires_local_servers
def test_generated_acl_allows_module_commands_only_in_the_namespace(tmp_path):
    passwords = dict.fromkeys(get_account_names("shop").values(), "secret")
    (tmp_path / "users.acl").write_text(render_acl_file("shop", passwords, WRITES.keys()))
    with modules.create_module_server("--aclfile", str(tmp_path / "users.acl")) as server:
        url = server.url.replace("//", "//shop-ordinary:secret@")
        with keyrail.connect(url, namespace="shop") as db, keyrail.connect(url) as unscoped_db:
            for write in WRITES.values():
                assert write(db)
                with pytest.raises(keyrail.ServerError, match="NOPERM"):
                    write(unscoped_db)
            assert db.search.count(INDEX) == 0
            assert db.timeseries.mget({"a": "b"}).keys() == {"t"}
        with redis.Redis.from_url(url) as client, pytest.raises(redis.exceptions.NoPermissionError):
            client.execute_command("FT.DROPINDEX", "shop:h:#all")


@requires_local_servers
def test_cluster_rejects_queries_that_span_nodes(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(modules.get_module_directory()))
    with (
        ClusterDeployment(*modules.get_load_options(), replicas=0) as cluster,
        keyrail.connect(cluster.url, namespace="shop", timeout=10) as db,
    ):
        for key in "abcdef":
            db.json.set(key, "$", key)
            db.bloom.add(f"b:{key}", key)
            db.timeseries.add(f"t:{key}", 1, 2, retention=9, labels={"a": "b"})
            results = db.json.get(key), db.bloom.card(f"b:{key}"), db.timeseries.range(f"t:{key}")
            assert results == (key, 1, [(1, 2)])
        with pytest.raises(keyrail.CrossSlotError):
            db.json.mget(["a", "b"])
        for call in 2 * [
            lambda: db.search.create(INDEX),
            lambda: db.search.search(INDEX),
            lambda: db.search.aggregate(INDEX, compute={"n": COUNT}),
            lambda: db.timeseries.mget({"a": "b"}),
            lambda: db.timeseries.mrange({"a": "b"}),
        ]:
            with pytest.raises(keyrail.UnsupportedError, match="Cluster") as caught:
                call()
            assert caught.value.outcome == "not_run"
        assert "SEARCH" not in db.capabilities
        assert "TIME_SERIES" in db.capabilities


@requires_local_servers
@pytest.mark.lanes
def test_sentinel_supports_every_module(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(modules.get_module_directory()))
    with (
        SentinelDeployment(*modules.get_load_options()) as deployment,
        keyrail.connect(deployment.url, namespace="shop", timeout=10) as db,
    ):
        assert all(write(db) for write in WRITES.values())
        db.hset("h:1", "t", "x")
        assert (db.search.count(INDEX), list(db.timeseries.mget({"a": "b"}))) == (1, ["t"])


@requires_local_servers
def test_harness_versions_match_loaded_modules(execute_command):
    loaded_versions = {
        name: version_number for _, name, _, version_number, *_ in execute_command("MODULE", "LIST")
    }
    for name, version in modules.VERSIONS.items():
        version_number = loaded_versions[name]
        assert (
            f"{version_number // 10000}.{version_number // 100 % 100}.{version_number % 100}"
            == version
        )


@pytest.mark.parametrize("page_name", ["json", "search", "time-series", "probabilistic"])
def test_documentation_examples_run_without_error(page_name, modules_url, namespace):
    page = (DOCS / f"guide/{page_name}.md").read_text("utf-8")
    program = "\n".join(re.findall(r"^```py(?:thon)?\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    program, url_count = re.subn(r'"\w+://[^"]*"', lambda _: repr(modules_url), program)
    assert url_count == program.count("keyrail.connect(") > 0
    subprocess.run([sys.executable, "-c", program.replace('"shop"', repr(namespace))], check=True)
