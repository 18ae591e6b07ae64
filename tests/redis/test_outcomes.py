"""A write whose reply is lost is never sent again, whatever `retry=` says."""

import itertools

import pytest
import redis
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff

import keyrail.redis
from harness.calling import wait_until
from harness.proxies.fault_proxy import drop_data
from harness.servers import HOST, find_free_port

WRITE_COUNT = 10


def disconnect_after_requests(proxy, command_name, interval=1):
    """Close the connection in place of the reply, to each `interval`th request for the command."""
    request_counter, is_reply_lost = itertools.count(), False

    def inspect_request(data):
        nonlocal is_reply_lost
        is_reply_lost = command_name in data and next(request_counter) % interval == 0
        return data

    proxy.on_request = inspect_request
    proxy.on_reply = lambda data: None if is_reply_lost else data


@pytest.fixture
def retry(api):
    retry_class = redis.retry.Retry if api is keyrail.redis else redis.asyncio.retry.Retry
    return retry_class(NoBackoff(), 5)


def test_stock_client_duplicates_each_write_whose_reply_is_lost(proxy, stock):
    disconnect_after_requests(proxy, b"INCRBY", interval=2)
    with redis.Redis(HOST, proxy.port) as client:
        for _ in range(WRITE_COUNT):
            client.incr("count")
    assert int(stock.get("count")) == 2 * WRITE_COUNT


def increment_directly(client):
    client.incr("count")


def increment_in_pipeline(client, transaction=False):
    pipeline = client.pipeline(transaction)
    pipeline.get("other")
    pipeline.incr("count")
    pipeline.execute()


def increment_in_transaction(client):
    increment_in_pipeline(client, transaction=True)


def increment_in_module_pipeline(client):
    increment_in_pipeline(client.ts())


def increment_while_watching(client):
    while True:  # the loop that redis-py's manual recommends
        pipeline = client.pipeline()
        try:
            pipeline.watch("other")
            pipeline.multi()
            pipeline.incr("count")
            return pipeline.execute()
        except redis.WatchError:
            continue


def increment_in_script(client):
    client.eval("return redis.call('INCRBY', KEYS[1], 1)", 1, "count")


@pytest.mark.parametrize("is_single", [False, True], ids=["pool", "single"])
@pytest.mark.parametrize(
    "increment",
    [
        increment_directly,
        increment_in_pipeline,
        increment_in_transaction,
        increment_in_module_pipeline,
        increment_while_watching,
        increment_in_script,
    ],
)
def test_write_whose_reply_is_lost_runs_once(api, adopt, retry, proxy, stock, increment, is_single):
    if (
        increment is increment_in_module_pipeline
        and redis.VERSION < (8, 2)
        and api is not keyrail.redis
    ):
        pytest.skip("this redis-py has no asyncio module pipelines")
    arguments = {"retry": retry, "retry_on_error": [redis.ConnectionError]}
    client = adopt(
        api.Redis(host=HOST, port=proxy.port, single_connection_client=is_single, **arguments)
    )
    disconnect_after_requests(proxy, b"INCRBY")
    for _ in range(WRITE_COUNT):
        with pytest.raises(redis.ConnectionError) as raised:
            increment(client)
        assert raised.value.outcome == "unknown"
    assert int(stock.get("count")) == WRITE_COUNT


def test_stock_client_on_a_keyrail_pool_does_not_duplicate_writes(proxy, stock):
    retry = redis.retry.Retry(NoBackoff(), 5)
    client = redis.Redis.from_pool(keyrail.redis.ConnectionPool.from_url(proxy.url, retry=retry))
    disconnect_after_requests(proxy, b"INCRBY")
    with client, pytest.raises(redis.ConnectionError):
        client.incr("count")
    assert stock.get("count") == b"1"


def test_timed_out_write_runs_once(from_url, retry, proxy, stock):
    client = from_url(proxy.url, retry=retry, socket_timeout=1)
    client.ping()
    proxy.on_reply = drop_data
    with pytest.raises(redis.TimeoutError) as raised:
        client.incr("count")
    assert (raised.value.outcome, stock.get("count")) == ("unknown", b"1")


@pytest.mark.parametrize("is_single", [False, True], ids=["pool", "single"])
def test_read_whose_reply_is_lost_is_retried(from_url, proxy, stock, is_single):
    stock.set("text", "a")
    disconnect_after_requests(proxy, b"STRLEN", interval=2)
    assert from_url(proxy.url, single_connection_client=is_single).strlen("text") == 1


def test_lost_watch_raises_watch_error_and_sends_no_transaction(from_url, proxy, stock):
    pipeline = from_url(proxy.url).pipeline()
    pipeline.watch("count")
    proxy.close_connections()
    wait_until(lambda: proxy.open_connections == 0)
    pipeline.multi()
    pipeline.incr("count")
    with pytest.raises(redis.WatchError):
        pipeline.execute()
    assert stock.get("count") is None


def test_refused_connection_fails_without_waiting_for_the_timeout(from_url):
    with pytest.raises(redis.ConnectionError, match="refused") as raised:
        from_url(f"redis://{HOST}:{find_free_port()}", socket_timeout=None).incr("count")
    assert raised.value.outcome == "not_run"


def test_call_succeeds_as_soon_as_the_server_is_back(from_url, proxy):
    client = from_url(proxy.url)
    proxy.refuse_connections()
    for _ in range(10):
        pytest.raises(redis.ConnectionError, client.ping)
    proxy.listen()
    assert client.ping()
