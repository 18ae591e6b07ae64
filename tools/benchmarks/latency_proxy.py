"""`python -m benchmarks.latency_proxy PORT UPSTREAM [SECONDS]`: delay each reply (by 1 ms)."""

import asyncio
import sys
from functools import partial

from harness.servers import HOST


class UpstreamProtocol(asyncio.Protocol):
    def __init__(self, send):
        self.data_received = send


class ClientProtocol(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        transport.pause_reading()
        self.connect_task = asyncio.create_task(self.connect_upstream())

    async def connect_upstream(self):
        loop = asyncio.get_running_loop()
        delay_seconds = float(sys.argv[3]) if sys.argv[3:] else 0.001
        create_protocol = partial(
            UpstreamProtocol, partial(loop.call_later, delay_seconds, self.transport.write)
        )
        self.upstream, _ = await loop.create_connection(create_protocol, HOST, int(sys.argv[2]))
        self.transport.resume_reading()

    def data_received(self, data):
        self.upstream.write(data)


async def main():
    server = await asyncio.get_running_loop().create_server(ClientProtocol, HOST, int(sys.argv[1]))
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
