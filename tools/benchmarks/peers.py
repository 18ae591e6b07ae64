"""keyrail and its peers, connected to one server with their default settings."""

import asyncio
import contextlib
import ssl
from functools import partial
from pathlib import Path

import coredis
import glide
import glide_sync
import redis
import redis.asyncio

import keyrail
from benchmarks import measure
from harness.servers import HOST

# Every key starts with "bench:", so the guard has a prefix to check on each call.
POLICY = keyrail.Policy(allow_prefixes=["bench:"])
MAX_CONCURRENT_CALLS = 2000


class Peers(contextlib.ExitStack):
    """`sync` and `aio` map each library's name to its client.

    The methods make benchmarks for an operation. If a library's method or arguments differ, pass
    `glide=`, `redis_py=` or `coredis=` as (name, args), or None to leave that library out.
    """

    def __init__(self, server, runner: asyncio.Runner, ca_file: Path | None = None):
        """Connect every library to `server`, over TLS if `ca_file` is set."""
        super().__init__()
        self.runner = runner
        self.port = server.port
        self._ca_file = ca_file
        self._url, self._redis_py_options = server.url, {"host": HOST, "port": self.port}
        if ca_file:
            self._url = f"rediss://{HOST}:{self.port}?ssl_ca_certs={ca_file}"
            self._redis_py_options |= {"ssl": True, "ssl_ca_certs": str(ca_file)}
        self.sync = {
            measure.KEYRAIL: keyrail.connect(self._url, policy=POLICY),
            "redis-py": redis.Redis(**self._redis_py_options),
            "glide": glide_sync.GlideClient.create(self._build_glide_config(glide_sync)),
        }
        for client in self.sync.values():
            self.callback(client.close)
        self.aio = runner.run(self._open_async_clients())
        self.callback(lambda: runner.run(self._close_async_clients()))

    def _build_glide_config(self, module):
        ca_pem = self._ca_file and self._ca_file.read_bytes()
        return module.GlideClientConfiguration(
            [module.NodeAddress(HOST, self.port)],
            use_tls=bool(ca_pem),
            request_timeout=5000,
            inflight_requests_limit=MAX_CONCURRENT_CALLS,
            advanced_config=module.AdvancedGlideClientConfiguration(
                tls_config=module.TlsAdvancedConfiguration(root_pem_cacerts=ca_pem)
            ),
        )

    async def _open_async_clients(self):
        clients = {
            measure.KEYRAIL: keyrail.connect_async(self._url, policy=POLICY),
            "redis-py": redis.asyncio.Redis(
                **self._redis_py_options, max_connections=MAX_CONCURRENT_CALLS
            ),
            "glide": await glide.GlideClient.create(self._build_glide_config(glide)),
        }
        tls = self._ca_file and ssl.create_default_context(cafile=self._ca_file)
        ready_event, self._close_event = asyncio.Event(), asyncio.Event()

        async def hold_coredis():  # it must be entered and left by one task
            async with coredis.Redis(HOST, self.port, ssl_context=tls) as clients["coredis"]:
                ready_event.set()
                await self._close_event.wait()

        self._coredis_task = asyncio.create_task(hold_coredis())
        await ready_event.wait()
        return clients

    async def _close_async_clients(self):
        self._close_event.set()
        await self._coredis_task
        await self.aio["glide"].close()
        await self.aio["redis-py"].aclose()
        await self.aio[measure.KEYRAIL].aclose()

    def make_sync_benchmarks(self, name, args, thread_count=1, is_slow=False, **overrides):
        calls = _bind_calls(self.sync, name, args, overrides)
        return {
            peer: measure.make_sync_benchmark(call, thread_count, is_slow=is_slow)
            for peer, call in calls.items()
        }

    def make_async_benchmarks(self, name, args, task_count=64, is_slow=False, **overrides):
        calls = _bind_calls(self.aio, name, args, overrides)
        return {
            peer: measure.make_async_benchmark(self.runner, call, task_count, is_slow=is_slow)
            for peer, call in calls.items()
        }

    def make_batch_benchmarks(self, name, args, batch_size):
        """Return benchmarks that send a batch of `size` commands and read every result."""

        def queue_commands(batch):
            method = getattr(batch, name)
            return [method(*args) for _ in range(batch_size)]

        def run_keyrail_batch():
            with self.sync[measure.KEYRAIL].batch() as batch:
                pending_results = queue_commands(batch)
            return [pending.result() for pending in pending_results]

        def run_redis_py_batch():
            queue_commands(batch := self.sync["redis-py"].pipeline(transaction=False))
            return batch.execute()

        def run_glide_batch():
            queue_commands(batch := glide_sync.Batch(is_atomic=False))
            return self.sync["glide"].exec(batch, raise_on_error=True)

        async def run_coredis_batch():
            async with self.aio["coredis"].pipeline(transaction=False) as batch:
                queue_commands(batch)
            return batch.results

        calls = {
            measure.KEYRAIL: run_keyrail_batch,
            "redis-py": run_redis_py_batch,
            "glide": run_glide_batch,
        }
        benchmarks = {
            peer: measure.make_sync_benchmark(call, 1, batch_size) for peer, call in calls.items()
        }
        return benchmarks | {
            "coredis": measure.make_async_benchmark(self.runner, run_coredis_batch, 1, batch_size)
        }


def _bind_calls(clients, name, args, overrides):
    invocations = {peer: overrides.get(peer.replace("-", "_"), (name, args)) for peer in clients}
    return {
        peer: partial(getattr(clients[peer], invocation[0]), *invocation[1])
        for peer, invocation in invocations.items()
        if invocation is not None
    }
