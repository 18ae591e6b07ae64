import pytest

from harness.sequences import compare_sequences
from keyrail.server.algorithms.hyperloglog import sketch

HEADER = b"HYLL\1" + bytes(10) + b"\x80"


def test_random_hyperloglog_commands_match_redis(connect_differential):
    placeholder_values = {
        "key": ["a", "a", "b", "b", "c", "c", "text", "list"],
        "element": ["''", *range(30)],
    }
    templates = """
        PFADD {key} {element} {element}
        PFADD {key} a-longer-element-{element}
        PFADD {key}
        PFCOUNT {key}
        PFCOUNT {key} {key}
        PFMERGE {key}
        PFMERGE {key} {key} {key}
        GET {key}
    """
    compare_sequences(
        connect_differential, templates, placeholder_values, setup="SET text HYLL\nRPUSH list x"
    )


@pytest.mark.parametrize("counts", [[20] * 100, [100] * 20 + [5000, 30_000]], ids=["few", "many"])
def test_hyperloglog_bytes_and_estimates_match_redis_from_sparse_to_dense(differential, counts):
    added_count = 0
    for count in counts:
        differential(
            "PFADD",
            "a",
            *(b"user:%d" % number for number in range(added_count, added_count + count)),
        )
        differential("PFADD", "small", added_count)
        added_count += count
        differential.run_commands("GET a\nPFCOUNT a\nGET a\nPFCOUNT a small\nPFADD a user:1")
    differential.run_commands("PFMERGE small a\nGET small\nPFCOUNT small")


def test_pfmerge_promotes_large_sparse_values_to_dense(differential):
    differential("PFADD", "a", *range(1200))
    differential("PFADD", "b", *range(2000, 3200))
    differential.run_commands(
        "EXPIRE a 1000\nPFMERGE c b\nGET c\nPFMERGE a b\nGET a\nPFCOUNT a\nPERSIST a"
    )


def test_pfadd_to_last_dense_register_matches_redis(differential):
    differential("SET", "a", b"HYLL" + bytes(12 + 12288))
    element = next(
        number for number in range(10**6) if sketch.hash_element(b"%d" % number)[0] == 16383
    )
    differential.run_commands(f"PFADD a {element}\nGET a\nPFCOUNT a")


@pytest.mark.parametrize("body", [b"", b"\x7f\xfe", b"\x7f\xff\x80", b"\x7f\xff" * 40_000], ids=len)
def test_corrupt_sparse_hyperloglog_errors_match_redis(differential, body):
    differential("SET", "a", HEADER + body)
    differential.run_commands("PFCOUNT a\nPFCOUNT a b\nPFMERGE b a\nEXISTS b")


@pytest.mark.parametrize(
    "value", [HEADER, b"HYLL\2" + bytes(20), b"HYLL" + bytes(20), b""], ids=len
)
def test_pfadd_on_invalid_hyperloglog_string_matches_redis(differential, value):
    differential("SET", "a", value)
    differential.run_commands("PFADD a x\nGET a")
