"""A cluster scan returns every key that exists throughout it, even during resharding."""

import random
from itertools import islice

import pytest

import keyrail
from harness.calling import wait_until
from harness.deployments.base import STABILIZE_TIMEOUT_SECONDS, extend_url
from harness.lanes import MatrixEntry, list_matrix_entries
from keyrail.adapter import Adapter
from keyrail.protocol.hash_slots import SLOT_COUNT
from keyrail.transport.topology.cluster.nodes import ClusterNodeEntry, query_node_table
from keyrail.transport.topology.cluster.scan_cursor import ClusterScanCursor
from keyrail.transport.topology.cluster.topology import ClusterTopology

pytestmark = pytest.mark.topologies

TAGS = "abcdefghijkl"
KEYS = {f"{{{tag}}}{number}" for tag in TAGS for number in range(25)}


@pytest.fixture(scope="module", params=list_matrix_entries("cluster"))
def shared_deployment(request):
    with request.param.deploy(replicas=0, node_timeout=30) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_deployment):
    shared_deployment.wait_until_stable()
    shared_deployment.flush_all()
    return shared_deployment


def populate_keys(db):
    with db.batch() as batch:
        for key in KEYS:
            batch.set(key, 1)
    return db


@pytest.fixture
def db(connect, cluster):
    return populate_keys(connect(cluster.url))


def get_tags_on_node(cluster, node):
    return [tag for tag in TAGS if cluster.get_primary(tag) is node]


def test_stable_cluster_scan_returns_each_key_once_and_resumes_on_any_client(connect, db, cluster):
    cursor, seen_keys = db.scan(count=50)
    while cursor:
        cursor, page = connect(cluster.url).scan(cursor, count=50)
        seen_keys += page
    assert sorted(seen_keys) == sorted(KEYS)


def test_corrupt_cursor_restarts_the_scan(db):
    cursor, seen_keys = db.scan(db.scan(count=50)[0] + 1, count=50)
    while cursor:
        cursor, page = db.scan(cursor, count=50)
        seen_keys += page
    assert sorted(seen_keys) == sorted(KEYS)


def test_scan_covers_a_slot_that_moves_to_a_scanned_node(db, cluster):
    iterator = db.scan_iter(count=10)
    seen_keys = {first_key := next(iterator)}
    scanned_node = cluster.get_primary(first_key)
    while cluster.get_primary(key := next(iterator)) is scanned_node:
        seen_keys.add(key)
    unscanned_tag = next(
        tag for tag in TAGS if cluster.get_primary(tag) is not scanned_node and tag != key[1]
    )
    cluster.move_slot(unscanned_tag, scanned_node)
    assert seen_keys.union([key], iterator) == KEYS


def test_scan_covers_keys_of_a_migrating_slot_that_move_to_a_scanned_node(db, cluster):
    first_node, *_, last_node = dict.fromkeys(map(cluster.get_primary, db.scan_iter()))
    tag, iterator, seen_keys = (
        get_tags_on_node(cluster, last_node)[0],
        db.scan_iter(count=10),
        set(),
    )
    with cluster.migrate_slot(tag, first_node) as migration:
        while cluster.get_primary(key := next(iterator)) is first_node:
            seen_keys.add(key)
        migration.move_keys(*(f"{{{tag}}}{number}" for number in range(20)))
        assert seen_keys.union([key], iterator) == KEYS


def test_scan_completes_when_only_the_source_reports_a_migration(db, cluster):
    with cluster.migrate_slot("a") as migration:
        cluster.send_command(migration.target, "CLUSTER", "SETSLOT", migration.slot, "STABLE")
        assert set(db.scan_iter()) == KEYS
        source = cluster.send_command(migration.source, "CLUSTER", "MYID")
        cluster.send_command(
            migration.target, "CLUSTER", "SETSLOT", migration.slot, "IMPORTING", source
        )


def test_scan_covers_every_key_during_repeated_migrations(db, cluster):
    rng, (cursor, seen_keys) = random.Random(3), db.scan(count=10)
    for tag in rng.sample(TAGS, 6):
        other_nodes = [node for node in cluster.nodes if node is not cluster.get_primary(tag)]
        with cluster.migrate_slot(tag, rng.choice(other_nodes)) as migration:
            for offset in range(3):
                migration.move_keys(*(f"{{{tag}}}{index}" for index in range(offset, 25, 4)))
                if cursor:
                    cursor, page = db.scan(cursor, count=10)
                    seen_keys += page
        cluster.wait_until_stable()
    while cursor:
        cursor, page = db.scan(cursor, count=10)
        seen_keys += page
    assert set(seen_keys) == KEYS


def test_scan_covers_every_slot_when_cluster_nodes_is_denied(connect, db, cluster):
    for node in cluster.nodes:
        cluster.send_command(
            node, "ACL", "SETUSER", "plain", "on", ">pw", "~*", "+@all", "-cluster|nodes"
        )
    refusal_count = cluster.count_errors("NOPERM")
    restricted_db = connect(extend_url(cluster.url, "plain:pw"))
    assert sorted(restricted_db.scan_iter(count=10)) == sorted(KEYS)
    first_node, *_, last_node = dict.fromkeys(map(cluster.get_primary, restricted_db.scan_iter()))
    iterator, seen_keys = restricted_db.scan_iter(count=10), set()
    while cluster.get_primary(key := next(iterator)) is first_node:
        seen_keys.add(key)
    cluster.move_slot(get_tags_on_node(cluster, last_node)[0], first_node)
    assert seen_keys.union([key], iterator) == KEYS
    assert cluster.count_errors("NOPERM") == refusal_count + 1


def test_hscan_returns_every_field_of_a_hash_that_migrates(db, cluster):
    fields = dict.fromkeys(map(str, range(600)), "1")
    db.hset("{a}hash", mapping=fields)
    iterator = db.hscan_iter("{a}hash", count=20)
    seen_keys = dict(next(iterator) for _ in range(300))
    with cluster.migrate_slot("a") as migration:
        migration.move_keys("{a}hash")
        assert seen_keys | dict(iterator) == fields


@pytest.mark.lanes
@pytest.mark.parametrize("known_to_all", [True, False])
def test_scan_covers_keys_on_a_new_node_that_owns_no_slot(connect, monkeypatch, known_to_all):
    async def get_node_table(topology, node, deadline):
        table = await query_node_table(node, "ip", deadline)
        knows_new_node = known_to_all or node.address.port != cluster.nodes[0].port
        return [entry for entry in table if knows_new_node or entry.slot_ranges]

    monkeypatch.setattr(ClusterTopology, "query_node_table", get_node_table)
    with MatrixEntry("cluster", "redis-7.4").deploy(replicas=0) as cluster:
        db = populate_keys(connect(cluster.url))
        with cluster.migrate_slot("a", cluster.add_primary()) as migration:
            migration.move_keys("{a}0", "{a}1")
            assert set(islice(db.scan_iter(count=10), 5 * len(KEYS))) == KEYS


@pytest.mark.lanes
@pytest.mark.parametrize("matrix_entry", list_matrix_entries("cluster"))
def test_scan_continues_after_its_primary_is_killed(connect, matrix_entry):
    with matrix_entry.deploy(node_timeout=1) as cluster:
        iterator = populate_keys(connect(cluster.url, timeout=STABILIZE_TIMEOUT_SECONDS)).scan_iter(
            count=10
        )
        seen_keys = [next(iterator) for _ in range(30)]
        cluster.get_primary(seen_keys[-1]).kill()
        assert {*seen_keys, *iterator} == KEYS


@pytest.mark.lanes
@pytest.mark.parametrize("build", ["redis-8.8", "valkey-9.1"])
def test_scan_writes_and_subscriptions_survive_atomic_slot_migration(connect, build):
    with MatrixEntry("cluster", build).deploy(node_timeout=30) as cluster:
        db = populate_keys(connect(cluster.url, timeout=STABILIZE_TIMEOUT_SECONDS))
        first_node, *_, last_node = dict.fromkeys(map(cluster.get_primary, db.scan_iter()))
        tag, iterator, seen_keys = (
            get_tags_on_node(cluster, last_node)[0],
            db.scan_iter(count=10),
            set(),
        )
        while cluster.get_primary(key := next(iterator)) is first_node:
            seen_keys.add(key)
        slot, counts = cluster.get_slot(tag), []
        subscription = db.ssubscribe(tag).__enter__()
        if build == "redis-8.8":
            cluster.send_command(first_node, "CLUSTER", "MIGRATION", "IMPORT", slot, slot)
        else:
            target_arguments = ["NODE", cluster.send_command(first_node, "CLUSTER", "MYID")]
            cluster.send_command(
                last_node, "CLUSTER", "MIGRATESLOTS", "SLOTSRANGE", slot, slot, *target_arguments
            )

        def increment_and_check_migrated():
            is_migrated = cluster.get_primary(tag) is first_node
            counts.append(db.incr(f"{{{tag}}}0"))
            return is_migrated

        wait_until(increment_and_check_migrated, STABILIZE_TIMEOUT_SECONDS)
        assert isinstance(subscription.get(timeout=STABILIZE_TIMEOUT_SECONDS), keyrail.Gap)
        assert counts == list(range(2, len(counts) + 2))
        assert seen_keys.union([key], iterator) == KEYS


def test_adapter_accepts_the_long_cursor_of_fragmented_slots(db, cluster):
    cursor = ClusterScanCursor(unscanned_slots=int("01" * (SLOT_COUNT // 2), 2)).encode()
    with Adapter(cluster.url) as adapter:
        first_page = adapter.call("scan", {"cursor": cursor, "count": 10})
        assert len(first_page["next"]["args"]["cursor"]) > 10_000
        assert adapter.call("scan", first_page["next"]["args"])["keys"] != first_page["keys"]


def test_cursor_round_trips_any_slot_bitmaps():
    rng = random.Random(5)
    for slot_bitmaps in (
        [1, 0, 1 << SLOT_COUNT - 1, 0],
        [rng.getrandbits(SLOT_COUNT) for _ in range(4)],
    ):
        cursor = ClusterScanCursor(2**32 - 1, 7, 2**64 - 1, *slot_bitmaps)
        assert ClusterScanCursor.decode(cursor.encode()) == cursor


def test_slot_that_is_imported_again_is_not_marked_scanned():
    cursor = ClusterScanCursor(stable_slots=0b11)
    cursor.update_slots(ClusterNodeEntry("id", None, frozenset(), "-", True, ["0"], ["1-<-other"]))
    assert (cursor.stable_slots, cursor.migrating_slots, cursor.importing_slots) == (
        0b01,
        0,
        0,
    )
