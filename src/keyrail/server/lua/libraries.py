"""The registry of compiled function libraries.

`EngineCore.libraries` holds the sources, which a store persists. The compiled form is rebuilt
whenever it differs from them, as it does after a restart.
"""

from collections.abc import Collection, Iterable

from keyrail.server.engine.scripting import FunctionLibrary, RegisteredFunction
from keyrail.server.lua import shebang
from keyrail.server.lua.execution import ScriptExecution
from keyrail.server.lua.interpreter import Interpreter, LuaFailure
from keyrail.server.protocol.errors import CommandError, format_argument


class LibraryRegistry:
    def __init__(self, execution: ScriptExecution) -> None:
        self._engine = execution.engine
        self.interpreter = Interpreter(execution, for_functions=True)
        self.by_name: dict[bytes, FunctionLibrary] = {}
        self.functions: dict[bytes, RegisteredFunction] = {}
        """The functions of all libraries, by lower-case name."""
        self._sources: dict[bytes, bytes] = {}

    def refresh(self) -> None:
        """Recompile all libraries if the engine's sources have changed. Raise CommandError."""
        if self._sources != self._engine.libraries:
            self._clear_libraries()
            for source in self._engine.libraries.values():
                self._add_library(self._compile_library(source))

    def load_library(self, source: bytes, replace: bool) -> bytes:
        """Add the library `source` and return its name. `replace` allows overwriting a library.

        Raise CommandError if the library cannot be loaded.
        """
        name, _ = shebang.parse_library(source)
        if name in self.by_name and not replace:
            raise CommandError(f"ERR Library '{format_argument(name)}' already exists")
        self.restore_libraries([source], b"REPLACE")
        return name

    def restore_libraries(self, sources: Iterable[bytes], policy: bytes) -> None:
        """Add all of `sources`, or raise CommandError. `policy` is APPEND, REPLACE or FLUSH."""
        new_libraries: dict[bytes, FunctionLibrary] = {}
        try:
            for source in sources:
                name, _ = shebang.parse_library(source)
                if name in new_libraries or (name in self.by_name and policy == b"APPEND"):
                    raise CommandError(f"ERR Library {format_argument(name)} already exists")
                new_libraries[name] = self._compile_library(source)
            old_libraries = [] if policy == b"FLUSH" else self.by_name.values()
            kept_libraries = [
                library for library in old_libraries if library.name not in new_libraries
            ]
            self._check_size_and_names([*kept_libraries, *new_libraries.values()])
        except BaseException:
            for library in new_libraries.values():
                self._release_functions(library)
            raise
        for name in self.by_name.keys() - {library.name for library in kept_libraries}:
            self.delete_library(name)
        for library in new_libraries.values():
            self._add_library(library)
            self._engine.set_library(library.name, library.source)

    def delete_library(self, name: bytes) -> None:
        library = self.by_name.pop(name)
        del self._sources[name]
        for function in library.functions:
            del self.functions[function.name.lower()]
        self._release_functions(library)
        self._engine.set_library(name, None)

    def flush(self) -> None:
        for name in list(self._engine.libraries):
            self._engine.set_library(name, None)
        self._clear_libraries()

    def _clear_libraries(self) -> None:
        self.by_name, self.functions, self._sources = {}, {}, {}
        self.interpreter.reset()

    def _add_library(self, library: FunctionLibrary) -> None:
        self.by_name[library.name] = library
        self._sources[library.name] = library.source
        self.functions |= {function.name.lower(): function for function in library.functions}

    def _release_functions(self, library: FunctionLibrary) -> None:
        for function in library.functions:
            self.interpreter.release_handle(function.handle)

    def _check_size_and_names(self, libraries: Collection[FunctionLibrary]) -> None:
        max_bytes = self.interpreter.max_source_bytes
        if sum(len(library.source) for library in libraries) > max_bytes:
            raise CommandError(f"OOM function libraries would exceed {max_bytes} bytes")
        names = set()
        for library in libraries:
            for function in library.functions:
                if function.name.lower() in names:
                    raise CommandError(
                        f"ERR Function {format_argument(function.name)} already exists"
                    )
                names.add(function.name.lower())

    def _compile_library(self, source: bytes) -> FunctionLibrary:
        name, code = shebang.parse_library(source)
        try:
            body_handle = self.interpreter.compile_chunk(code, b"@user_function")
        except LuaFailure as failure:
            raise CommandError(f"ERR Error compiling function: {failure.message}") from None
        try:
            functions = self.interpreter.register_library(body_handle)
        except LuaFailure as failure:
            raise CommandError(f"ERR Error registering functions: {failure.message}") from None
        finally:
            self.interpreter.release_handle(body_handle)
        if not functions:
            raise CommandError("ERR No functions registered")
        return FunctionLibrary(name, source, functions)
