"""The pool, signals, finalizers, forks and gevent."""

import asyncio
import gc
import multiprocessing
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from math import inf

import pytest

import keyrail
from harness.calling import wait_until
from harness.proxies.fault_proxy import forward_data, make_delay_filter
from keyrail.transport.connection.pool import Checkout, Pool
from keyrail.transport.error_value import TransportError
from keyrail.transport.threads.runtime import ThreadRuntime
from keyrail.transport.threads.socket_stream import SocketStream


def test_pool_release_tolerates_checkout_between_any_two_opcodes():
    def add_checkout(frame, event, arg):
        frame.f_trace_opcodes = True
        pool._checkouts[Checkout()] = None
        return add_checkout

    pool, tracer = Pool(ThreadRuntime(), connect=None, size=2, max_waiting=10), sys.gettrace()
    sys.settrace(add_checkout)
    try:
        pool.release(Checkout())
    finally:
        sys.settrace(tracer)
    assert pool.get_usage().waiting


def test_each_thread_receives_its_own_reply(url):
    with keyrail.connect(url, timeout=30) as db, ThreadPoolExecutor(16) as threads:
        texts = [str(n) for n in range(2000)]
        assert list(threads.map(db.echo, texts)) == texts


def test_pool_does_not_exceed_connection_limit(proxy):
    db = keyrail.connect(proxy.url, timeout=30, limits=keyrail.Limits(regular=2))
    with db, ThreadPoolExecutor(16) as threads:
        assert sorted(threads.map(db.incr, ["n"] * 500)) == list(range(1, 501))
    assert proxy.accepted_count <= 2


def test_pool_timeout_has_outcome_not_run(proxy, redis_py_client):
    db = keyrail.connect(proxy.url, timeout=0.5, limits=keyrail.Limits(blocking=1))
    with db, ThreadPoolExecutor() as threads:
        blocked_call = threads.submit(db.blpop, "a", timeout=30)
        wait_until(lambda: redis_py_client.info("clients")["blocked_clients"])
        with pytest.raises(keyrail.DeadlineExceeded, match="free connection") as error_info:
            db.blpop("b", timeout=1)
        db.rpush("a", "done")
        assert blocked_call.result() == ("a", "done")
    assert error_info.value.outcome == "not_run"


@pytest.mark.timeout(method="thread")
@pytest.mark.parametrize("error_class", [KeyboardInterrupt, TimeoutError])
def test_signal_exception_leaks_no_reply_or_pool_slot(proxy, redis_py_client, error_class):
    def raise_interrupt(*_):
        raise error_class

    redis_py_client.mset({"a": "A", "b": "B"})
    previous_handler = signal.signal(signal.SIGALRM, raise_interrupt)
    with keyrail.connect(proxy.url, timeout=10, limits=keyrail.Limits(regular=1)) as db:
        db.ping()
        proxy.on_reply = make_delay_filter(0.3)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(error_class) as error_info:
            db.get("a")
        signal.signal(signal.SIGALRM, previous_handler)
        assert type(error_info.value) is error_class
        proxy.on_reply = forward_data
        assert db.get("b") == "B"


@pytest.mark.parametrize("error_class", [RuntimeError, TimeoutError])
def test_signal_exception_propagates_while_waiting_for_credentials(real_redis, error_class):
    def raise_interrupt(*_):
        raise error_class

    def get_credentials():
        time.sleep(0.1)  # for the caller to start waiting
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        call_finished.wait(10)
        return "default", ""

    call_finished = threading.Event()
    previous_handler = signal.signal(signal.SIGUSR1, raise_interrupt)
    try:
        with keyrail.connect(real_redis.url, timeout=10, credentials=get_credentials) as db:
            error = pytest.raises(error_class, db.ping).value
            call_finished.set()
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert type(error) is error_class


def test_first_call_to_the_embedded_engine_imports_no_server_module():
    program = """
import sys, keyrail
db = keyrail.connect("memory://")
modules = set(sys.modules)
db.set("key", "value")
print([name for name in sys.modules.keys() - modules if name.startswith("keyrail.server")])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_finalizer_can_use_client_during_call(real_redis, redis_py_client):
    class CyclicGarbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            db.incr("finalised")

    thresholds = gc.get_threshold()
    with keyrail.connect(real_redis.url, timeout=10) as db:
        try:
            for n in range(1, 60):
                gc.collect(0)
                gc.set_threshold(n)  # moves the collection through the call
                CyclicGarbage()
                assert db.incr("n") == n
        finally:
            gc.set_threshold(*thresholds)
        gc.collect()
    assert redis_py_client.get("finalised") == "59"


def run_in_child_process(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_forked_child_opens_its_own_sockets(proxy):
    def run_child():
        assert db.incr("n") == 3
        assert asyncio.run(adb.incr("n")) == 4
        db.close()
        asyncio.run(adb.aclose())

    adb = keyrail.connect_async(proxy.url, timeout=10)
    with keyrail.connect(proxy.url, timeout=10) as db, asyncio.Runner() as runner:
        assert (db.incr("n"), runner.run(adb.incr("n"))) == (1, 2)
        run_in_child_process(run_child)
        assert (db.incr("n"), runner.run(adb.incr("n"))) == (5, 6)
    assert proxy.accepted_count == 4


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("scheme", ["redis", "redis+sentinel", "redis+cluster"])
def test_calls_import_no_module_after_construction(
    real_redis, redis_py_client, scheme, asynchronous
):
    url = real_redis.url.replace("redis", scheme) + "/service" * ("sentinel" in scheme)
    program = f"""
import asyncio, contextlib, sys, keyrail
db = keyrail.connect{"_async" * asynchronous}({url!r}, timeout=0.2, confirm_writes=True)
before = set(sys.modules)
for call in db.ping, db.scan, lambda: db.incr("n"):
    with contextlib.suppress(keyrail.Error):
        asyncio.run(call()) if {asynchronous} else call()
print(set(sys.modules) - before)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_cache_imports_no_module_at_first_use(real_redis, redis_py_client):
    program = f"""
import asyncio, sys, keyrail
numbers = keyrail.Cache({real_redis.url!r}, timeout=10).region("numbers", int, ttl=60)
before = set(sys.modules)
print(numbers.get(1, abs), asyncio.run(numbers.aget(2, abs)), set(sys.modules) - before)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 2 set()\n"


def test_embedded_engine_raises_config_error_in_forked_child():
    def run_child():
        with pytest.raises(keyrail.ConfigError, match="keyrail serve"):
            db.get("k")

    with keyrail.connect(f"memory://{uuid.uuid4()}") as db:
        db.set("k", "v")
        run_in_child_process(run_child)
        assert db.get("k") == "v"


def test_gevent_timeout_does_not_affect_other_greenlets(proxy, redis_py_client):
    redis_py_client.mset({"a": "slow", "b": "B"})
    proxy.on_reply = lambda data: make_delay_filter(0.3)(data) if b"slow" in data else data
    program = f"""
from gevent import monkey; monkey.patch_all()
import gevent, keyrail
db = keyrail.connect("{proxy.url}", timeout=10, limits=keyrail.Limits(regular=2))
with gevent.Timeout(0.1, False):
    print(db.get("a"))
print({{greenlet.get() for greenlet in [gevent.spawn(db.get, "b") for _ in range(20)]}})
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "{'B'}\n"


def test_calls_succeed_without_select_poll(real_redis, redis_py_client, monkeypatch):
    monkeypatch.delattr(select, "poll")
    with keyrail.connect(real_redis.url, timeout=10) as db:
        db.mset({str(n): "x" * 1_000_000 for n in range(8)})
        assert db.strlen("7") == 1_000_000


def test_calls_succeed_without_ctypes(real_redis, redis_py_client):
    program = f"""
import sys
import threading
import time
sys.modules["ctypes"] = None
import keyrail
db = keyrail.connect({real_redis.url!r}, timeout=10)
print(db.incr("n"), db.incr("n"))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 2\n"


def test_write_to_reset_connection_does_not_raise_sigpipe():
    program = """
import select, signal, socket, struct
from keyrail.transport.error_value import TransportError
from keyrail.transport.threads.socket_stream import SocketStream

signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as command-line tools do
with socket.create_server(("127.0.0.1", 0)) as listener:
    near = socket.create_connection(listener.getsockname())
    with listener.accept()[0] as far:
        far.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
select.select([near], [], [])
try:
    SocketStream(near, is_encrypted=False).write(b"late", 0)
except TransportError as error:
    print(error.value.outcome)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "unknown\n"


def test_writes_arrive_complete_and_ordered_when_socket_buffer_fills():
    client_socket, server_socket = socket.socketpair()
    stream = SocketStream(client_socket, is_encrypted=False)
    chunks = [bytes([n]) * 15_001 for n in range(100)]
    for chunk in chunks:
        stream.write(chunk, inf)
    assert stream.unsent_bytes > 0
    with server_socket, ThreadPoolExecutor(1) as threads:
        receive_future = threads.submit(server_socket.recv, 1_500_100, socket.MSG_WAITALL)
        wait_until(lambda: stream.write(b"", inf) or not stream.unsent_bytes)
        assert receive_future.result() == b"".join(chunks)
        assert not stream.is_closed_or_readable()
    assert stream.is_closed_or_readable()
    with pytest.raises(TransportError):
        stream.write(b"late", inf)
    stream.close()


def test_partially_sent_write_has_outcome_not_run(proxy, redis_py_client):
    with keyrail.connect(proxy.url, timeout=1.0) as db:
        db.ping()
        proxy.on_request = make_delay_filter(2)
        with db.batch() as batch:
            writes = [batch.set(str(n), "x" * 1_000_000) for n in range(40)]
    outcomes = [
        pytest.raises(keyrail.DeadlineExceeded, item.result).value.outcome for item in writes
    ]
    assert (outcomes[0], outcomes[-1]) == ("unknown", "not_run")
    assert outcomes == sorted(outcomes, reverse=True)


def test_dir_lists_lazily_imported_names():
    program = "import keyrail; print(set(keyrail.__all__) - set(dir(keyrail)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_import_keyrail_does_not_import_slow_modules():
    slow_modules = {"asyncio", "ssl", "lupa", "keyrail.cache"}
    program = f"import sys, keyrail; print({slow_modules} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
