"""AINL's compiler, extended to preprocess every source file with `prepare`."""

import logging
from pathlib import Path
from types import FunctionType
from typing import Any

import compiler_v2

from keyrail.adapter.ainl.source import QUOTE_MARKER, prepare
from keyrail.errors import ArgumentError

_log = logging.getLogger("keyrail.adapter")


class _PreprocessingCompiler(compiler_v2.AICodeCompiler):  # type: ignore[misc]  # AINL ships no types
    def compile(self, code: str, *, source_path: str | None, **options: object) -> Any:
        """Compile `code`. Unlike the base class, also raise for errors in included files."""
        name = source_path or "the workflow"
        try:
            program = super().compile(prepare(code), source_path=source_path, **options)
        except UnicodeDecodeError:
            raise ArgumentError(f"{name}: an included file is not valid UTF-8") from None
        except ValueError as error:
            raise ArgumentError(f"{name}: {error}".replace(QUOTE_MARKER, "")) from None
        if errors := program.get("errors"):
            raise ArgumentError(f"{name}: {'; '.join(errors[:5])}".replace(QUOTE_MARKER, ""))
        for line in program.get("meta", ()):
            _log.warning("%s: AINL skips line %s, which it cannot parse", name, line["lineno"])
        return program

    def _emit_include_diagnostic(
        self, *, lineno: int, message: str, contract_violation_reason: str, **_: object
    ) -> None:
        """Raise ArgumentError. AINL would skip the file and return null from each call into it."""
        if not contract_violation_reason.startswith("Non-strict"):  # that file is still included
            raise ArgumentError(f"line {lineno}: {message}")


# AINL instantiates the compiler for an included file by its global name, and has no hook for it.
# A copy of that method with its own globals avoids patching AINL for the rest of the process.
_PreprocessingCompiler._process_include_prelude = FunctionType(
    compiler_v2.AICodeCompiler._process_include_prelude.__code__,
    {**vars(compiler_v2), "AICodeCompiler": _PreprocessingCompiler},
)


def compile_workflow(
    source: str,
    path: str | Path | None = None,
    *,
    strict: bool = False,
    strict_reachability: bool = False,
) -> dict[str, Any]:
    """Compile a workflow, preprocessing it and its included files with `prepare`.

    Args:
        source: The workflow's text.
        path: The workflow's file. Included files are resolved relative to it.
        strict: Use AINL's strict mode.
        strict_reachability: In strict mode, also reject unreachable labels.

    Returns:
        The program to pass to AINL's `RuntimeEngine`.

    Raises:
        ArgumentError: The workflow or an included file is invalid, or `source` has no label.
    """
    compiler = _PreprocessingCompiler(strict_mode=strict, strict_reachability=strict_reachability)
    program: dict[str, Any] = compiler.compile(source, source_path=str(path) if path else None)
    if not program["labels"].keys() - {"_anon"}:
        source_name = path or "the source"
        raise ArgumentError(
            f"{source_name} contains no workflow: it must define a label, such as L1:"
        )
    return program
