import os
import queue
import random
import signal
import subprocess
import sys
import threading
import time
import uuid

import pytest

from harness.calling import wait_until
from harness.differential import RespClient
from keyrail.server.frontends import embedded


class EmbeddedClient(RespClient):
    def __init__(self, engine_name):
        super().__init__()
        self.output = queue.SimpleQueue()
        self.connection = embedded.connect_embedded(
            engine_name, self.output.put, lambda: self.output.put(b"")
        )

    def send_bytes(self, data):
        self.connection.send(data, 30)

    def receive_bytes(self):
        if not (data := self.output.get(timeout=30)):
            raise EOFError
        self.received += data


@pytest.fixture
def engine_name():
    return uuid.uuid4().hex


def test_connections_with_same_name_share_engine_across_threads(engine_name):
    def increment_counter():
        client = EmbeddedClient(engine_name)
        for _ in range(500):
            client("INCR n")

    threads = [threading.Thread(target=increment_counter) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (EmbeddedClient(engine_name)("GET n"), EmbeddedClient(engine_name + "2")("GET n")) == (
        b"2000",
        None,
    )


def test_blocked_commands_time_out_and_keys_expire_without_event_loop(engine_name):
    client = EmbeddedClient(engine_name)
    assert client("WAIT 1 5") == 0
    client("CONFIG SET notify-keyspace-events Ex")
    listener = EmbeddedClient(engine_name)
    listener("SUBSCRIBE __keyevent@0__:expired")
    client("SET k v PX 5")
    assert listener.read()[-1] == b"k"


def test_close_called_inside_engine_disconnects_session(engine_name):
    subscriber, client = EmbeddedClient(engine_name), EmbeddedClient(engine_name)
    subscriber("SUBSCRIBE c")
    embedded.connect_embedded(
        engine_name, lambda _: subscriber.connection.close(), lambda: None
    ).send(b"PING\r\n", 30)
    assert client("PUBLISH c x") == 0
    with pytest.raises(ConnectionError):
        subscriber("PING")


def test_send_runs_nothing_after_lock_timeout(engine_name):
    callback_entered, may_return = threading.Event(), threading.Event()
    slow_connection = embedded.connect_embedded(
        engine_name, lambda _: (callback_entered.set(), may_return.wait(30)), lambda: None
    )
    threading.Thread(target=slow_connection.send, args=(b"PING\r\n", 30)).start()
    callback_entered.wait(30)
    client = EmbeddedClient(engine_name)
    with pytest.raises(TimeoutError):
        client.connection.send(b"SET k v\r\n", 0.01)
    may_return.set()
    assert client("GET k") is None


def test_infinite_script_stops_on_kill_or_time_limit(engine_name):
    client, other_client = EmbeddedClient(engine_name), EmbeddedClient(engine_name)
    client("CONFIG SET busy-reply-threshold 5")
    threading.Thread(target=client.send, args=("EVAL 'while true do end' 0",)).start()
    while other_client("SCRIPT KILL").marker == "-":
        pass
    assert b"killed" in client.read().value
    other_client("CONFIG SET script-time-limit 20")
    assert other_client("EVAL 'while true do end' 0").marker == "-"


def test_engine_remains_usable_after_keyboard_interrupt(engine_name):
    interrupt_flags, generator = [], random.Random(1)

    def raise_interrupt(*_):
        if interrupt_flags:
            raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGUSR1, raise_interrupt)
    try:
        for _ in range(40):
            client = EmbeddedClient(engine_name)
            timer = threading.Timer(
                generator.random() / 1000, os.kill, (os.getpid(), signal.SIGUSR1)
            )
            try:
                interrupt_flags.append(True)
                timer.start()
                while True:
                    client.connection.send(b"INCR n\r\n", 30)
            except KeyboardInterrupt:
                interrupt_flags.clear()
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    other_client = EmbeddedClient(engine_name)
    threading.Thread(target=other_client.send, args=("PING",)).start()
    assert other_client.read().value == b"PONG"


def test_thread_that_misses_a_lock_handoff_gets_the_next_one(engine_name):
    runner, killer = EmbeddedClient(engine_name), EmbeddedClient(engine_name)
    runner("CONFIG SET busy-reply-threshold 500")
    script = ("EVAL", "while true do end", 0)
    threading.Thread(target=runner.send, args=script).start()
    embedded_engine = embedded._get_embedded_engine(engine_name)
    wait_until(lambda: embedded_engine._is_entered)
    # The handler runs inside the wait for the lock, and outlasts the first handoff.
    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(1))
    try:
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        killer.connection.send(b"SCRIPT KILL\r\n", 15)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert killer.read().value == b"OK"
    assert b"killed" in runner.read().value


FORK_SCRIPT = """
import os, sys
from keyrail.server.frontends.embedded import ForkedEngineError, connect_embedded
full, empty = (connect_embedded(name, print, print) for name in ("full", "empty"))
assert not {"lupa", "uvloop"} & sys.modules.keys()
full.send(b"SET k v\\r\\n", 1)
sys.stdout.flush()
if os.fork() == 0:
    empty.send(b"INCR n\\r\\n", 1)
    reconnect = lambda: connect_embedded("full", print, print)
    for use_engine in (lambda: full.send(b"GET k\\r\\n", 1), reconnect):
        try:
            use_engine()
        except ForkedEngineError as error:
            print("keyrail serve" in str(error))
    sys.exit()
os.wait()
full.send(b"EXISTS k n\\r\\n", 1)
"""


def test_forked_child_cannot_use_engine_with_parent_data():
    lines = subprocess.check_output([sys.executable, "-c", FORK_SCRIPT], text=True).split()
    assert lines == [r"b'+OK\r\n'", r"b':1\r\n'", "True", "True", r"b':1\r\n'"]


def test_commands_succeed_and_timer_starts_later_if_thread_start_fails(engine_name, monkeypatch):
    def fail_thread_start(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    client = EmbeddedClient(engine_name)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", fail_thread_start)
        assert client("SET a 1 PX 1").value == b"OK"
    client("BLPOP empty 0.01")  # only the timer thread can unblock this
    assert client("DBSIZE") == 0


def test_thread_inside_engine_cannot_enter_it_again(engine_name):
    client, errors = EmbeddedClient(engine_name), []

    def send_from_callback(_):
        try:
            client.connection.send(b"SET k v\r\n", 30)
        except TimeoutError as error:
            errors.append(error)

    embedded.connect_embedded(engine_name, send_from_callback, lambda: None).send(b"PING\r\n", 30)
    assert (len(errors), client("GET k")) == (1, None)
