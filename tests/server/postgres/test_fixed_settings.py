"""Settings that the PostgreSQL store cannot honour are refused, and never reported as active."""

from harness.differential import TaggedReply
from harness.postgres import connect_when_ready, get_info


def test_config_set_requirepass_is_refused(start_gateway):
    gateway = start_gateway()
    client = connect_when_ready(gateway)
    reply = client("CONFIG SET maxclients 77 requirepass hunter2")
    assert reply.value.startswith(b"ERR CONFIG SET failed (possibly related to argument 'requirep")
    assert b"--password-file" in reply.value
    assert b"hunter2" not in reply.value
    assert get_info(gateway)["maxclients"] == "10000"


def test_eviction_policy_is_reported_as_noeviction_and_no_row_is_deleted(start_gateway, run_sql):
    gateway = start_gateway("--max-memory=100kb", "--max-memory-policy=allkeys-lru")
    client = connect_when_ready(gateway)
    client("MSET", *(word for index in range(1000) for word in (index, "x" * 1000)))
    fields = get_info(gateway)
    assert (fields["maxmemory_policy"], fields["evicted_keys"]) == ("noeviction", "0")
    assert run_sql("select count(*) from redis.strings") == [(1000,)]
    assert "WARNING ignoring --max-memory-policy allkeys-lru" in gateway.log_file.read_text()

    assert b"never evicts a key" in client("CONFIG SET maxmemory-policy volatile-lru").value
    assert client("CONFIG SET maxmemory-policy NoEviction") == TaggedReply("+", b"OK")
    assert client("CONFIG GET maxmemory-policy") == [b"maxmemory-policy", b"noeviction"]
