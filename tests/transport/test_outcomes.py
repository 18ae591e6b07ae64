"""The outcome that a caller gets after a network failure must match what the server did."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import keyrail
from harness.calling import wait_until
from harness.proxies.fault_proxy import drop_data, make_delay_filter
from harness.servers import create_real_server, find_free_port


def catch_error(function, *args, **kwargs):
    with pytest.raises(keyrail.Error) as error_info:
        function(*args, **kwargs)
    return error_info.value


def make_disconnect_once_filter():
    disconnect_flags = iter([True])
    return lambda data: None if next(disconnect_flags, False) else data


def test_no_connection_is_made_until_first_use(connect, proxy):
    db = connect(proxy.url)
    assert proxy.accepted_count == 0
    db.ping()
    db.ping()
    assert proxy.accepted_count == 1


def test_dropped_reply_does_not_duplicate_write(connect, proxy, redis_py_client):
    replies = itertools.count(1)
    proxy.on_reply = lambda data: None if data[:1] == b":" and next(replies) % 10 == 0 else data
    db = connect(proxy.url)
    outcomes = []
    for n in range(300):
        try:
            db.rpush("list", n)
        except keyrail.ConnectionFailed as error:
            outcomes.append(error.outcome)
    assert outcomes == ["unknown"] * 30
    assert redis_py_client.lrange("list", 0, -1) == [str(n) for n in range(300)]


def test_read_is_retried_after_disconnect(connect, proxy):
    db = connect(proxy.url)
    db.set("a", "1")
    proxy.on_reply = make_disconnect_once_filter()
    assert db.get("a") == "1"
    assert proxy.requests.count(b"\r\nGET\r\n") == 2


def test_read_is_not_reordered_after_later_write_in_batch(connect, proxy, redis_py_client):
    db = connect(proxy.url)
    db.ping()
    proxy.on_reply = make_disconnect_once_filter()
    with db.batch() as batch:
        read_before_write, write, read_after_write = batch.get("n"), batch.incr("n"), batch.get("n")
    assert (
        catch_error(read_before_write.result).outcome
        == catch_error(write.result).outcome
        == "unknown"
    )
    assert read_after_write.result() == redis_py_client.get("n") == "1"


def test_transaction_with_lost_reply_is_unknown_and_runs_once(connect, proxy, redis_py_client):
    db = connect(proxy.url)
    db.ping()
    proxy.on_reply = make_disconnect_once_filter()
    with db.transaction() as transaction:
        results = [transaction.incr("n"), transaction.get("n")]
    assert [catch_error(item.result).outcome for item in results] == ["unknown", "unknown"]
    assert redis_py_client.get("n") == "1"


def test_refused_connection_is_not_run_and_reports_address(connect):
    port = find_free_port()
    error = catch_error(connect(f"redis://127.0.0.1:{port}", timeout=0.3).incr, "n")
    assert (error.outcome, error.command, error.address) == ("not_run", "INCR", f"127.0.0.1:{port}")
    assert isinstance(error, ConnectionError)
    assert "refused" in str(error)


def test_write_is_retried_during_short_outage(connect, proxy):
    proxy.refuse_connections()
    restart_timer = threading.Timer(0.1, proxy.listen)
    restart_timer.start()
    assert connect(proxy.url).incr("n") == 1
    restart_timer.join()


def test_reconnect_attempts_use_backoff(connect, proxy):
    proxy.on_request = lambda data: None
    assert catch_error(connect(proxy.url, timeout=0.5).incr, "n").outcome == "not_run"
    assert proxy.accepted_count < 15


def test_dropped_traffic_times_out_and_client_recovers(connect, proxy):
    db = connect(proxy.url, timeout=0.5)
    db.ping()
    proxy.drop_traffic()
    error = catch_error(db.incr, "n")
    assert isinstance(error, keyrail.DeadlineExceeded)
    assert error.outcome == "unknown"
    proxy.restore_traffic()
    assert db.incr("n") == 1


def test_reply_after_timeout_is_discarded(connect, proxy, redis_py_client):
    redis_py_client.mset({"a": "A", "b": "B"})
    db = connect(proxy.url, timeout=0.5)
    db.ping()
    proxy.on_reply = lambda data: make_delay_filter(0.7)(data) if data == b"$1\r\nA\r\n" else data
    assert catch_error(db.get, "a").outcome == "unknown"
    for _ in range(8):
        assert db.get("b") == "B"
        time.sleep(0.04)


def test_call_is_not_sent_after_its_deadline(connect, proxy, redis_py_client):
    proxy.on_reply = make_delay_filter(0.5)
    db = connect(proxy.url, timeout=0.1)
    assert catch_error(db.set, "late", "x").outcome == "not_run"
    wait_until(lambda: proxy.open_connections == 0)
    assert b"late" not in proxy.requests
    assert not redis_py_client.exists("late")


@pytest.mark.parametrize("marker", [b"%7", b"+OK"])
@pytest.mark.parametrize("forwarded_reply_count", range(3))
def test_incomplete_handshake_runs_no_command(
    connect, proxy, redis_py_client, marker, forwarded_reply_count
):
    def truncate_replies(data):
        threading.Timer(0.01, proxy.close_connections).start()
        starts = [offset for offset in range(len(data)) if data.startswith(marker, offset)]
        return data[: starts[min(forwarded_reply_count, len(starts) - 1)] + 2] if starts else b""

    proxy.on_reply = truncate_replies
    assert catch_error(connect(f"{proxy.url}/3", timeout=0.1).set, "k", "v").outcome == "not_run"
    assert redis_py_client.info("keyspace") == {}


def test_closed_idle_connection_is_replaced_without_error(connect, proxy):
    db = connect(proxy.url)
    for n in range(1, 6):
        assert db.incr("n") == n
        proxy.close_connections()
        wait_until(lambda: proxy.open_connections == 0)


def test_block_timeout_is_added_to_deadline(connect, url):
    db = connect(url, timeout=0.4)
    db.set("a", "1")
    with ThreadPoolExecutor() as threads:
        start = time.monotonic()
        pop_future = threads.submit(db.brpop, "empty", timeout=0.6)
        assert db.get("a") == "1"
        assert pop_future.result() is None
    assert time.monotonic() - start >= 0.55


def test_close_fails_sent_calls_as_unknown_and_queued_calls_as_not_run(
    connect, proxy, redis_py_client
):
    db = connect(proxy.url, limits=keyrail.Limits(regular=1, max_in_flight=1))
    db.ping()
    proxy.on_reply = drop_data
    with ThreadPoolExecutor(100) as threads:
        calls = [threads.submit(catch_error, db.rpush, "list", n) for n in range(100)]
        wait_until(lambda: redis_py_client.llen("list"))
        db.close()
    errors = [call.result() for call in calls]
    assert {type(error) for error in errors} == {keyrail.ClosedError}
    sent_values = [str(n) for n, error in enumerate(errors) if error.outcome == "unknown"]
    assert sent_values == redis_py_client.lrange("list", 0, -1)
    assert sum(error.outcome == "not_run" for error in errors) == 99
    wait_until(lambda: proxy.open_connections == 0)


def test_close_waits_for_reply_in_flight(connect, proxy, redis_py_client):
    db = connect(proxy.url)
    db.ping()
    proxy.on_reply = make_delay_filter(0.1)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(db.incr, "n")
        wait_until(lambda: redis_py_client.get("n"))
        db.close()
    assert call.result() == 1


def test_non_resp_server_fails_call_as_not_run(connect, proxy):
    proxy.on_reply = lambda data: b"HTTP/1.1 400 Bad Request\r\n\r\n"
    error = catch_error(connect(proxy.url).incr, "n")
    assert error.outcome == "not_run"
    assert "RESP" in str(error)


@pytest.mark.parametrize("text", ["LOADING Redis is loading the dataset in memory", "ERR odd"])
def test_write_is_retried_only_after_known_refusal(connect, proxy, text):
    db = connect(proxy.url)
    db.ping()
    injected_replies = iter([f"-{text}\r\n".encode()])
    proxy.on_reply = lambda data: next(injected_replies, data)
    if text.startswith("LOADING"):
        assert db.incr("n") == 2  # the first INCR ran; its error was injected
    else:
        assert catch_error(db.incr, "n").outcome == "ran"


def test_readonly_error_reconnects_to_new_primary_at_same_address(connect, proxy, redis_py_client):
    with create_real_server() as old_primary:
        proxy.upstream_port, new_port = old_primary.port, proxy.upstream_port
        db = connect(proxy.url)
        db.ping()
        with type(redis_py_client)(port=old_primary.port) as admin:
            admin.replicaof("127.0.0.1", find_free_port())
        proxy.upstream_port = new_port
        assert db.incr("n") == 1
        assert redis_py_client.get("n") == "1"


def test_protocol_error_has_outcome_not_run(connect, proxy):
    db = connect(proxy.url)
    db.ping()
    proxy.on_request = lambda data: data.replace(b"$5\r\nvalue", b"$999999999999\r\n")
    with pytest.raises(keyrail.ServerError, match="Protocol error") as error_info:
        db.set("key", "value")
    assert error_info.value.outcome == "not_run"


def test_calls_after_an_oversized_reply_do_not_wait_for_its_remainder(
    connect, proxy, redis_py_client
):
    def drop_remainder(data):
        if b"xx" not in data:
            return data
        forwarded_sizes.append(len(data))
        return data if sum(forwarded_sizes[:-1]) < 200_000 else b""

    forwarded_sizes = []
    redis_py_client.set("large", "x" * 5_000_000)
    db = connect(proxy.url, policy=keyrail.Policy(max_reply_bytes=100_000))
    db.ping()
    proxy.on_reply = drop_remainder
    assert type(catch_error(db.get, "large")) is keyrail.ReplyTooLarge
    assert [db.incr("counter") for _ in range(20)] == list(range(1, 21))
    assert proxy.accepted_count == 2
    wait_until(lambda: proxy.open_connections == 1)
