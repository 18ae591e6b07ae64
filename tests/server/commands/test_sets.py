import collections
import sys

import pytest

from harness.sequences import compare_sequences
from keyrail.server.values.set import Set

PLACEHOLDER_VALUES = {
    "key": ["a", "a", "b", "b", "c", "c", "none", "text"],
    "target": ["a", "b", "c"],
    "member": [1, 2, -3, "x", "y", "''"],
    "count": [0, 1, 2, 9, -1, -6, "x"],
    "operation": ["SINTER", "SUNION", "SDIFF"],
}


def test_random_set_commands_match_redis(connect_differential):
    templates = """
        SADD {key} {member} {member} {member}
        SADD {target} {member} {member}
        SADD {target} {member}
        SREM {key} {member} {member}
        SMOVE {key} {key} {member}
        SCARD {key}
        SISMEMBER {key} {member}
        SMISMEMBER {key} {member} {member}
        ~SMEMBERS {key}
        ~{operation} {key}
        ~{operation} {key} {key}
        ~{operation} {key} {key} {key}
        {operation}STORE {target} {key} {key}
        SINTERCARD 2 {key} {key} LIMIT {count}
        SINTERCARD {count} {key} {key}
        ?SSCAN {key} 0 MATCH * COUNT {count}
        SSCAN {key} 0 NOVALUES
        ?SRANDMEMBER {key}
        ?SRANDMEMBER {key} {count}
        SRANDMEMBER {key} 1 2
        ~SPOP {key} 100
        SPOP {key} 0
        SPOP {key} -1
        SPOP {key} 1 2
        SPOP missing
    """
    checks = "~SMEMBERS a\n~SMEMBERS b\n~SMEMBERS c"
    compare_sequences(
        connect_differential, templates, PLACEHOLDER_VALUES, setup="SET text 1", checks=checks
    )


def test_small_set_member_order_matches_redis(differential):
    differential.run_commands("""
        SADD numbers 10 -2 7 300
        SADD words pear apple 1 fig
        SMEMBERS numbers
        SSCAN numbers 0
        SMEMBERS words
        SINTER numbers numbers
    """)


def test_set_store_commands_overwrite_destination_type_and_ttl(differential):
    differential.run_commands(
        "SADD a 1\nSET t x EX 100\nSUNIONSTORE t a\nTTL t\nSMEMBERS t\nSDIFFSTORE t a a\nTYPE t"
    )


def test_sinter_of_70_sets_matches_redis(differential):
    for number in range(70):
        differential("SADD", number, *(member for member in range(72) if member != number))
    differential("SINTER", *range(70))


def test_spop_returns_each_member_exactly_once(keyrail_backend):
    client = keyrail_backend.connect()
    client("SADD", "a", *range(200))
    popped_members = (
        [client("SPOP a") for _ in range(50)] + client("SPOP a 20") + client("SPOP a 129")
    )
    assert sorted(map(int, [*popped_members, client("SPOP a")])) == list(range(200))
    assert client("EXISTS a") == 0


@pytest.mark.parametrize("command", ["SRANDMEMBER a -2", "SRANDMEMBER a 2", "SPOP a 2"])
def test_random_set_members_are_uniformly_distributed(engine_client, command):
    member_counts = collections.Counter()
    for _ in range(1000):
        engine_client("SADD", "a", *range(10))
        member_counts.update(engine_client(command))
    assert len(member_counts) == 10
    # 7 standard deviations.
    assert 100 < min(member_counts.values()) <= max(member_counts.values()) < 300


def test_srandmember_over_reply_limit_is_rejected(engine_client):
    engine_client("SADD a x")
    assert b"reply would exceed" in engine_client("SRANDMEMBER a -9223372036854775807").value


def test_set_releases_memory_after_most_members_are_removed():
    value = Set.from_members(b"%d" % number for number in range(20_000))
    for number in range(3, 20_000):
        value.remove(b"%d" % number)
    assert list(value) == [b"0", b"1", b"2"]
    assert sys.getsizeof(value.members) < 4096
