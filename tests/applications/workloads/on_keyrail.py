"""`python on_keyrail.py MODULE [ARGUMENT...]` runs MODULE after `keyrail.redis.install()`.

The process exits if redis-py opens a connection by itself.
"""

import os
import runpy
import sys

import redis.asyncio

import keyrail.redis


def exit_process(connection):
    print(f"{connection!r} bypassed keyrail", file=sys.stderr, flush=True)
    os._exit(3)


redis.Connection._connect = redis.asyncio.Connection._connect = exit_process
keyrail.redis.install()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
