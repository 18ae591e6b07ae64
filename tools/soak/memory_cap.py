"""Run a function in a new process, where it and each server that it starts have a memory cap."""

import asyncio
import inspect
import multiprocessing
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

MIB = 1 << 20


def run_with_memory_limit(cap_mib: int, function: Callable[..., Any], *arguments: object) -> Any:
    """Return `function(*arguments)` from a new process whose memory is limited to `cap_mib`."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), _set_resource_limits, (cap_mib,)
    ) as pool:
        return pool.submit(function, *arguments).result()


def run_if_coroutine(result: Any) -> Any:
    """Run `result` to completion if it is a coroutine, and otherwise return it."""
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _set_resource_limits(cap_mib: int) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (cap_mib * MIB, cap_mib * MIB))
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
