"""The `keyrail run` command."""

import os
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from keyrail.adapter.profiles import resolve_profile
from keyrail.cli import adapter_support
from keyrail.errors import ArgumentError

_NonNegative = Annotated[int | None, Parameter(validator=validators.Number(gte=0))]


@Parameter(name="*", group="AINL runtime", negative=(), show_default=False)
@dataclass(frozen=True, kw_only=True)
class RuntimeFlags:
    """The options of AINL's compiler and engine, with the names that `ainl run` gives them.

    Parameters
    ----------
    runtime_async
        Use AINL's asynchronous runtime, as AINL_RUNTIME_ASYNC=1 does.
    strict
        Compile in AINL's strict mode.
    strict_reachability
        With --strict, also reject unreachable labels.
    execution_mode
        Whether the engine runs the workflow's graph or its steps; graph-preferred by default.
    no_step_fallback
        Fail if a label cannot run as a graph.
    unknown_op_policy
        What the engine does with an unknown operation.
    trace
        Add each executed step to the result, as "trace".
    trace_jsonl
        Append each executed step to this file, as JSON lines.
    host_adapter_allowlist
        The adapters to allow, separated by commas. Defaults to AINL_HOST_ADAPTER_ALLOWLIST.
    host_adapter_denylist
        The adapters to forbid, separated by commas. Defaults to AINL_HOST_ADAPTER_DENYLIST.
    max_steps
        The maximum number of steps. No --max flag can raise a security profile's limit.
    max_depth
        The maximum depth of calls.
    max_adapter_calls
        The maximum number of adapter calls.
    max_time_ms
        The maximum duration of the run, in milliseconds.
    max_frame_bytes
        The maximum size of the variables.
    max_loop_iters
        The maximum number of iterations of one loop.
    """

    runtime_async: bool = False
    strict: bool = False
    strict_reachability: bool = False
    execution_mode: Literal["graph-preferred", "steps-only", "graph-only"] = "graph-preferred"
    no_step_fallback: bool = False
    unknown_op_policy: Literal["skip", "error"] | None = None
    trace: bool = False
    trace_jsonl: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    host_adapter_allowlist: str = ""
    host_adapter_denylist: str = ""
    max_steps: _NonNegative = None
    max_depth: _NonNegative = None
    max_adapter_calls: _NonNegative = None
    max_time_ms: _NonNegative = None
    max_frame_bytes: _NonNegative = None
    max_loop_iters: _NonNegative = None

    def get_limits(self) -> dict[str, int]:
        """Return the --max flags that are set, under the names of AINL's limits."""
        return {
            name: value
            for name, value in asdict(self).items()
            if name.startswith("max_") and value is not None
        }

    def get_engine_options(self) -> dict[str, object]:
        """Return the keyword arguments for AINL's `RuntimeEngine`."""
        return {
            "runtime_async": self.runtime_async,
            "execution_mode": self.execution_mode,
            "step_fallback": not self.no_step_fallback,
            "unknown_op_policy": self.unknown_op_policy,
            "trace": self.trace,
            "trajectory_log_path": self.trace_jsonl and _prepare_trace_file(self.trace_jsonl),
            "host_adapter_allowlist": self.host_adapter_allowlist.replace(",", " ").split() or None,
            "host_adapter_denylist": self.host_adapter_denylist.replace(",", " ").split() or None,
        }


_DEFAULT_RUNTIME_FLAGS = RuntimeFlags()


def _prepare_trace_file(path: str) -> str:
    """Return the file to trace to. Raises ArgumentError, because AINL ignores write errors."""
    path = "/dev/stdout" if path == "-" else os.path.expanduser(path)
    try:
        open(path, "ab").close()
    except OSError as error:
        raise ArgumentError(f"--trace-jsonl: cannot open {path}: {error.strerror}") from None
    return path


def run(
    file: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    enable_adapter: Annotated[
        tuple[Literal["redis"], ...], Parameter(negative=(), show_default=False)
    ] = (),
    label: str | None = None,
    frame_json: str = "{}",
    json: Annotated[bool, Parameter(negative=(), show=False)] = True,
    runtime_flags: RuntimeFlags = _DEFAULT_RUNTIME_FLAGS,
    flags: adapter_support.AdapterFlags = adapter_support.DEFAULT_FLAGS,
) -> None:
    """Run an AINL workflow and print its result as JSON. It replaces `ainl run`.

    Example:

    ```
    keyrail run session.ainl --enable-adapter redis --redis-allow-write
    ```

    Exit statuses are those of keyrail call. 4, not run, means that no step ran.

    Parameters
    ----------
    file
        The workflow, in UTF-8.
    enable_adapter
        Let the workflow use Redis.
    label
        The label to start at. Defaults to the first label.
    frame_json
        The workflow's initial variables, as a JSON object: inline, or as @FILE.
    json
        Accepted for compatibility with `ainl run`. The output is always JSON.
    """
    with adapter_support.exit_on_error():
        with adapter_support.prepare_extra_import("ainl"):
            from keyrail.adapter.ainl import compile_workflow, workflow

        profile = resolve_profile(flags.security_profile)
        frame = adapter_support.read_json(frame_json, "--frame-json", float)
        if not isinstance(frame, dict):
            raise ArgumentError(f"--frame-json must be a JSON object, not {type(frame).__name__}")
        with flags.create_adapter() if enable_adapter else nullcontext() as adapter:
            if adapter is not None:
                adapter_support.warn_if_in_memory(adapter)
            program = compile_workflow(
                adapter_support.read_text(file),
                file,
                strict=runtime_flags.strict,
                strict_reachability=runtime_flags.strict_reachability,
            )
            result = workflow.run_workflow(
                program,
                adapter,
                profile=profile,
                label=label,
                frame=frame,
                limits=runtime_flags.get_limits(),
                engine_options=runtime_flags.get_engine_options(),
            )
        adapter_support.print_json(result)
