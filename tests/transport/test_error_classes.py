"""Each class of error reply, on each server: the outcome must agree with the observed effect."""

import contextlib
import itertools
import math
import socket

import pytest
import redis

import keyrail
from harness import lanes
from harness.calling import wait_until
from harness.servers import HOST, create_real_server, find_free_port, find_free_port_pair
from keyrail.transport import error_resolution, retry

# ECHO runs in every server state, and INFO counts its calls. So it counts a script's starts.
BODY = "redis.call('ECHO', 'started') return redis.{}('INCR', KEYS[1])"
LIBRARY = """#!lua name=test
local function run(keys, args)
  redis.call('ECHO', 'started')
  return redis.pcall(unpack(args))
end
redis.register_function('run', run)
redis.register_function{function_name='run_anywhere', callback=run, flags={'no-writes'}}
redis.register_function('forge', function(keys)
  redis.call('ECHO', 'started')
  return redis.error_reply(redis.call('GET', keys[1]))
end)
redis.register_function('fill', function(keys)
  redis.call('ECHO', 'started')
  redis.call('SETRANGE', keys[1], 50000000, 'x')
  return redis.pcall('APPEND', keys[1], 'x')
end)
"""


class ServerInspector:
    """An admin connection that reads one server's state without using keyrail."""

    def __init__(self, server, build):
        self.server = server
        self.build = build
        self.has_functions = build != "redis-6.2"
        self.client = redis.Redis(port=server.port, protocol=2, decode_responses=True)
        self.run = self.client.execute_command

    def count_calls(self, command):
        """Return how often `command` ran. A refused call counts as `rejected_calls` instead."""
        return self.client.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)

    def is_refusing(self, code, *command):
        with socket.create_connection((HOST, self.server.port)) as sock:
            sock.sendall(" ".join(command).encode() + b"\r\n")
            return sock.recv(100).startswith(f"-{code}".encode())

    @contextlib.contextmanager
    def configure(self, name, value):
        (original_value,) = self.client.config_get(name).values()
        self.client.config_set(name, value)
        yield
        self.client.config_set(name, original_value)

    @contextlib.contextmanager
    def run_in_background(self, command):
        with socket.create_connection((HOST, self.server.port)) as sock:
            sock.sendall(command.encode() + b"\r\n")
            yield
            sock.recv(100)


@pytest.fixture(params=lanes.list_builds())
def inspector(request):
    build = request.param
    with create_real_server("--enable-debug-command", "local", build=build) as server:
        inspector = ServerInspector(server, build)
        inspector.run("ACL SETUSER app on nopass ~* &* +@all")
        if inspector.has_functions:
            inspector.run("FUNCTION", "LOAD", LIBRARY)
        yield inspector
        inspector.client.close()


@pytest.fixture
def db(connect, inspector):
    return connect(f"redis://app:any@{HOST}:{inspector.server.port}")


@pytest.fixture(autouse=True)
def _limit_to_one_retry(monkeypatch):
    """Limit retries, so that a transient refusal is reported without waiting for the deadline."""
    monkeypatch.setattr(retry, "get_backoff_delay", lambda failure_count: math.inf)


def catch_error(function, *args):
    with pytest.raises(keyrail.Error) as error_info:
        function(*args)
    return error_info.value


def enter_oom(inspector, stack):
    stack.enter_context(inspector.configure("maxmemory", 1))


def enter_readonly(inspector, stack):
    inspector.run("REPLICAOF", HOST, find_free_port())
    stack.callback(inspector.run, "REPLICAOF", "NO", "ONE")


def enter_masterdown(inspector, stack):
    stack.enter_context(inspector.configure("replica-read-only", "no"))
    stack.enter_context(inspector.configure("replica-serve-stale-data", "no"))
    enter_readonly(inspector, stack)


def enter_noreplicas(inspector, stack):
    stack.enter_context(inspector.configure("min-replicas-to-write", 1))


def enter_misconf(inspector, stack):
    (inspector.server.directory / "dump.rdb").mkdir()  # the snapshot cannot be renamed to it
    stack.enter_context(inspector.configure("save", "3600 1"))
    inspector.run("BGSAVE")
    wait_until(lambda: inspector.is_refusing("MISCONF", "SET", "probe", "1"))


def enter_noperm(inspector, stack):
    inspector.run("ACL SETUSER app resetkeys ~other")


def enter_busy(inspector, stack):
    inspector.client.config_set("lua-time-limit", 1)
    stack.enter_context(inspector.run_in_background('EVAL "while true do end" 0'))
    stack.callback(inspector.run, "SCRIPT", "KILL")
    wait_until(lambda: inspector.is_refusing("BUSY", "GET", "probe"))


def enter_loading(inspector, stack):
    inspector.client.config_set("rdbcompression", "no")
    if inspector.build == "redis-6.2":  # it serves clients after each 2 MB that it loads
        inspector.run("DEBUG", "POPULATE", 100, "filler", 2**21)
    else:
        inspector.run("DEBUG", "POPULATE", 2000, "filler", 2000)
        inspector.client.config_set("loading-process-events-interval-bytes", 1024)
    inspector.client.config_set("key-load-delay", 50_000)
    stack.enter_context(inspector.run_in_background("DEBUG RELOAD"))
    if inspector.build != "redis-6.2":  # which refuses CONFIG SET until it has finished
        stack.callback(inspector.client.config_set, "key-load-delay", 0)
    wait_until(lambda: inspector.is_refusing("LOADING", "GET", "probe"))


STATES = {
    "OOM": enter_oom,
    "READONLY": enter_readonly,
    "MASTERDOWN": enter_masterdown,
    "NOREPLICAS": enter_noreplicas,
    "MISCONF": enter_misconf,
    "NOPERM": enter_noperm,
    "BUSY": enter_busy,
    "LOADING": enter_loading,
}
CHECKED_AT_EACH_WRITE = {"OOM", "READONLY", "NOREPLICAS", "MISCONF"}


def run_transaction(db):
    with db.transaction() as transaction:
        result = transaction.incr("counter")
    result.result()


@pytest.mark.parametrize("code", STATES)
def test_outcome_of_each_refusal_matches_its_effect(db, inspector, code):
    def build_script_call(source):
        return lambda: db.eval(source, 1, "counter")

    calls_refused_before_start = [lambda: db.incr("counter"), lambda: run_transaction(db)]
    if inspector.has_functions:
        calls_refused_before_start += [
            build_script_call("#!lua\n" + BODY.format("call")),
            build_script_call("#!lua\n" + BODY.format("pcall")),
            lambda: db.fcall(keyrail.Function("run"), ["counter"], ["INCR", "counter"]),
        ]
    plain_scripts = [build_script_call(BODY.format(name)) for name in ("call", "pcall")]
    if (inspector.build, code) == ("redis-6.2", "NOREPLICAS"):  # its scripts ignore that setting
        plain_scripts = []
    db.ping()

    with contextlib.ExitStack() as stack:
        STATES[code](inspector, stack)
        errors = [catch_error(call) for call in calls_refused_before_start]
        script_outcomes = [catch_error(call).outcome for call in plain_scripts]

    assert [(error.code, error.outcome) for error in errors] == [(code, "not_run")] * len(errors)
    expected = "ran" if code in CHECKED_AT_EACH_WRITE else "not_run"
    assert script_outcomes == [expected] * len(plain_scripts)
    assert inspector.count_calls("echo") == script_outcomes.count("ran")
    assert inspector.run("GET", "counter") is None


def end_refusal_after_reply(monkeypatch, stack, reply_count):
    """Close `stack` once `reply_count` calls have been refused, before their control commands."""
    replies = itertools.count(1)

    async def resolve_errors(*args):
        if next(replies) == reply_count:
            stack.close()
        await error_resolution.resolve_errors(*args)

    monkeypatch.setattr(retry, "resolve_errors", resolve_errors)


def test_lock_is_released_if_a_refusal_ends_right_after_its_reply(db, inspector, monkeypatch):
    monkeypatch.setattr(retry, "get_backoff_delay", lambda failure_count: 0)
    with contextlib.ExitStack() as stack, db.lock("job"):
        enter_busy(inspector, stack)
        end_refusal_after_reply(monkeypatch, stack, 1)
    assert inspector.run("EXISTS", "job") == 0


def test_function_is_resent_only_after_the_refusal_has_ended(db, inspector, monkeypatch):
    call = db.fcall, keyrail.Function("run"), ["counter"], ["INCR", "counter"]
    if not inspector.has_functions:
        assert type(catch_error(*call)) is keyrail.UnsupportedError
        return
    assert db.fcall(*call[1:]) == 1
    with contextlib.ExitStack() as stack:

        def end_refusal_on_third_retry(failure_count):
            if failure_count == 3:
                stack.close()
            return 0

        enter_busy(inspector, stack)
        monkeypatch.setattr(retry, "get_backoff_delay", end_refusal_on_third_retry)
        end_refusal_after_reply(monkeypatch, stack, 2)
        assert db.fcall(*call[1:]) == 2
    assert inspector.count_calls("echo") == 2


def test_read_only_function_is_resent_without_a_control_command(db, inspector, monkeypatch):
    call = db.fcall, keyrail.Function("run_anywhere", read_only=True), [], ["PING"]
    if not inspector.has_functions:
        assert type(catch_error(*call)) is keyrail.UnsupportedError
        return
    expected = db.fcall(*call[1:])
    with contextlib.ExitStack() as stack:
        enter_busy(inspector, stack)
        end_refusal_after_reply(monkeypatch, stack, 1)
        assert db.fcall(*call[1:]) == expected


@pytest.mark.parametrize("lua_function", ["call", "pcall"])
def test_script_that_publishes_on_a_demoted_primary_runs_once(db, inspector, lua_function):
    inspector.run("REPLICAOF", HOST, find_free_port())
    source = f"redis.call('PUBLISH', 'news', 1) return redis.{lua_function}('SET', KEYS[1], 1)"
    assert catch_error(db.eval, source, 1, "key").outcome == "ran"
    assert inspector.count_calls("publish") == 1


@pytest.mark.parametrize("lua_function", ["call", "pcall"])
@pytest.mark.parametrize("command", ["'OBJECT', 'NOSUCH'", "'NOSUCH'", "'GET'", "'LPOP', KEYS[1]"])
def test_script_that_fails_after_a_write_has_outcome_ran(db, inspector, lua_function, command):
    source = f"redis.call('INCR', KEYS[1]) return redis.{lua_function}({command})"
    assert catch_error(db.eval, source, 1, "counter").outcome == "ran"
    assert inspector.run("GET", "counter") == "1"


def test_script_with_a_denied_command_has_outcome_ran(db, inspector):
    inspector.run("ACL SETUSER app -incr")
    for lua_function in ("call", "pcall"):
        assert catch_error(db.eval, BODY.format(lua_function), 1, "counter").outcome == "ran"
    assert inspector.count_calls("echo") == 2


REFUSAL_TEXTS = [
    "LOADING Redis is loading the dataset in memory",
    "BUSY Redis is busy running a script. You can only call SCRIPT KILL or SHUTDOWN NOSAVE.",
    "MASTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'.",
    "READONLY You can't write against a read only replica.",
    "OOM command not allowed when used memory > 'maxmemory'.",
    "NOSCRIPT No matching script. Please use EVAL.",
    "MOVED 1 127.0.0.1:1",
    "TRYAGAIN Multiple keys request during rehashing of slot",
    "NOPERM No permissions to access a key",
    "EXECABORT Transaction discarded because of previous errors.",
    "ERR Function not found",
    "ERR Error compiling script (new function): user_script:1: unexpected symbol",
    "ERR unknown command 'EVALSHA', with args beginning with: ",
    "upstream failure",
]


def test_script_that_returns_the_text_of_a_refusal_runs_once(db, inspector):
    def run_in_block(open_block, source):
        with open_block() as block:
            block.get("other")
            result = block.eval(source, 1, "text")
        result.result()

    prefix = "redis.call('ECHO', 'started') return redis.error_reply"
    for text in REFUSAL_TEXTS:
        inspector.run("SET", "text", text)
        literal = f"{prefix}([[{text}]])"
        calls = [
            (db.eval, literal, 1, "text"),
            (db.eval, f"{prefix}(ARGV[1])", 1, "text", text),
            (db.eval, f"{prefix}(redis.call('GET', KEYS[1]))", 1, "text"),
            (run_in_block, db.batch, literal),
            (run_in_block, db.transaction, literal),
        ]
        if inspector.has_functions:
            calls.append((db.fcall, keyrail.Function("forge"), ["text"]))
        for call in calls:
            inspector.client.config_resetstat()
            assert catch_error(*call).outcome in ("ran", "unknown"), (text, call)
            assert inspector.count_calls("echo") == 1, (text, call)


def test_function_is_not_resent_if_a_write_is_refused_after_it_started(db, inspector):
    if not inspector.has_functions:
        assert type(catch_error(db.fcall, keyrail.Function("run"))) is keyrail.UnsupportedError
        return
    with inspector.configure("maxmemory", 20_000_000):
        assert db.fcall(keyrail.Function("fill"), ["large"]) == 50_000_002
    inspector.run("REPLICAOF", HOST, find_free_port())
    error = catch_error(db.fcall, keyrail.Function("run_anywhere"), [], ["INCR", "counter"])
    assert (error.outcome, inspector.count_calls("echo")) == ("ran", 2)


def test_script_or_function_that_cannot_start_has_outcome_not_run(db, inspector):
    assert catch_error(db.eval, "redis.call('ECHO', 1) return (", 0).outcome == "not_run"
    assert catch_error(db.fcall, keyrail.Function("absent")).outcome == "not_run"
    inspector.run("ACL SETUSER app -@scripting")
    for call in (db.eval, BODY.format("pcall"), 1, "k"), (db.fcall, keyrail.Function("run")):
        assert catch_error(*call).outcome == "not_run"
    assert inspector.count_calls("echo") == 0


def test_command_that_fails_during_execution_has_outcome_ran(db, inspector):
    inspector.run("SET", "text", "abc")
    errors = [catch_error(db.incr, "text"), catch_error(db.lpush, "text", 1)]
    assert [(error.code, error.outcome) for error in errors] == [
        ("ERR", "ran"),
        ("WRONGTYPE", "ran"),
    ]
    assert inspector.count_calls("incr") == inspector.count_calls("lpush") == 1


@pytest.mark.parametrize("build", lanes.list_builds())
def test_cluster_refusals_are_not_run(connect, build):
    port, _ = find_free_port_pair(10_000)  # the second is for the cluster bus
    with create_real_server("--cluster-enabled", "yes", build=build, port=port) as server:
        inspector, db = ServerInspector(server, build), connect(server.url)  # no slot is assigned
        for call in (db.incr, "counter"), (db.eval, BODY.format("pcall"), 1, "counter"):
            error = catch_error(*call)
            assert (error.code, error.outcome) == ("CLUSTERDOWN", "not_run")
        assert inspector.count_calls("echo") == inspector.count_calls("incr") == 0
        inspector.client.close()
