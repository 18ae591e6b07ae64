import random
from zlib import crc32

import pytest

from harness.engines import EngineDriver
from keyrail.server.values.member_index import ChecksumIndex, ListIndex


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("index_class", "is_rebuilt"),
    [(ListIndex, False), (ChecksumIndex, False), (ChecksumIndex, True)],
)
def test_index_scan_returns_every_member_not_removed_during_scan(index_class, is_rebuilt, seed):
    rng = random.Random(seed)
    members = {b"%d" % number for number in range(1000)}
    index, cursor, returned_members, retained_members = (
        index_class(sorted(members)),
        0,
        set(),
        set(members),
    )
    for _ in range(300):
        cursor, page = index.get_page(cursor, 10)
        assert members.issuperset([*page, index.choose_member(), *index.sample_members(3)])
        returned_members.update(page)
        if not cursor:
            break
        for member in (b"%d" % rng.randrange(500, 1500) for _ in range(20)):
            (index.remove if member in members else index.add)(member)
            members ^= {member}
            retained_members.discard(member)
        if is_rebuilt:
            index = index_class(members)
    assert cursor == 0
    assert retained_members <= returned_members
    assert sorted(index.sample_members(5000)) == sorted(members)


def test_members_with_equal_checksums_are_returned_in_one_page():
    colliding_members = {b"plumless", b"buckeroo"}
    assert len(set(map(crc32, colliding_members))) == 1
    index = ChecksumIndex([*colliding_members, *(b"%d" % number for number in range(10))])
    _, page = index.get_page(crc32(b"plumless"), 1)
    assert set(page) == colliding_members


def test_sscan_terminates_when_set_is_replaced_between_pages():
    client, members = EngineDriver().connect(), {b"%d" % number for number in range(500)}
    client("SADD", "source", *members)
    cursor, returned_members = b"0", set()
    for _ in range(20):
        client("SUNIONSTORE target source")
        cursor, page = client("SSCAN", "target", cursor, "COUNT", 50)
        returned_members.update(page)
        if cursor == b"0":
            break
    assert (cursor, returned_members) == (b"0", members)
