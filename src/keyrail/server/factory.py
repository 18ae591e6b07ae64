"""Assemble an engine with the standard command handlers and the Lua runtime."""

import functools
import importlib
import pkgutil
import time
from collections.abc import Callable, Mapping

from keyrail.server import commands
from keyrail.server.engine.core import EngineCore
from keyrail.server.engine.engine import Engine
from keyrail.server.engine.registry import REGISTERED_HANDLERS, Handler
from keyrail.server.engine.scripting import Scripting
from keyrail.server.engine.session import Session
from keyrail.server.engine.store import KeyspaceStore
from keyrail.server.settings import ServerSettings


def create_engine(
    settings: ServerSettings | None = None,
    clock: Callable[[], int] = time.time_ns,
    store: KeyspaceStore | None = None,
) -> Engine:
    """Return an engine that supports every command. `clock` returns nanoseconds since the epoch."""
    handlers = load_handlers()
    return Engine(settings, clock, store, handlers=handlers, create_scripting=create_scripting)


@functools.cache
def load_handlers() -> Mapping[str, Handler]:
    """Import every module in `keyrail.server.commands`, and return the handlers by command name."""
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}")
    return REGISTERED_HANDLERS


def create_scripting(engine: EngineCore[Session]) -> Scripting:
    from keyrail.server.lua.scripting import LuaScripting  # imports lupa, which is slow

    return LuaScripting(engine)
