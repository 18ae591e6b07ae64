"""Run one workflow on AINL's compiler and engine, subject to AINL's capability gate."""

import asyncio
import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from runtime.adapters.base import AdapterRegistry
from runtime.engine import AinlRuntimeError, RuntimeEngine
from tooling import capability_grant
from tooling.policy_validator import validate_ir_against_policy

from keyrail.adapter.adapter import Adapter
from keyrail.adapter.ainl.registration import RedisAdapter, RedisAdapterError
from keyrail.adapter.ainl.source import QUOTE_MARKER
from keyrail.errors import ArgumentError, Error, Outcome, PolicyError


class WorkflowError(Error):
    """The workflow started but did not finish. Its completed steps are not rolled back."""

    code = "WORKFLOW_FAILED"
    outcome = Outcome.RAN


class _WorkflowEngine(RuntimeEngine):  # type: ignore[misc]  # AINL ships no types
    def _trajectory_inputs_payload(self, *args: object) -> object:
        """Return a step's inputs for the trace file, without the markers of `prepare`."""
        inputs_text = json.dumps(super()._trajectory_inputs_payload(*args), ensure_ascii=False)
        return json.loads(inputs_text.replace(QUOTE_MARKER, ""))


def run_workflow(
    program: dict[str, Any],
    adapter: Adapter | None,
    *,
    profile: str | None,
    label: str | None,
    frame: dict[str, Any],
    limits: Mapping[str, int],
    engine_options: Mapping[str, object],
) -> dict[str, Any]:
    """Run the compiled workflow `program`, and return the label that ran and its result.

    `limits` can only lower the profile's limits. `engine_options` go to AINL's `RuntimeEngine`.
    If a step fails, raises that step's keyrail error, or a WorkflowError.
    """
    grant = capability_grant.load_profile_as_grant(profile) if profile else {}
    validation = validate_ir_against_policy(program, capability_grant.grant_to_policy(grant))
    if not validation["ok"]:
        raise PolicyError(f"under the profile {profile}: {validation['errors'][0]['message']}")
    registry = AdapterRegistry(allowed=["core"])
    if adapter is not None:
        registry.register("redis", RedisAdapter(adapter))
    elif "redis" in program["execution_requirements"]["required_capabilities"]:
        raise PolicyError("the workflow uses redis, which needs --enable-adapter redis")
    effective_limits = _combine_limits(grant.get("limits") or {}, limits)
    engine = _WorkflowEngine(program, adapters=registry, limits=effective_limits, **engine_options)
    with closing(engine):
        if (allowed_adapters := grant.get("allowed_adapters")) is not None:
            # The engine registers additional adapters, which the profile may forbid.
            for name in registry.keys() - set(allowed_adapters):
                registry.deny(name)
        label = label.removeprefix("L") if label else engine.default_entry_label()
        if label not in engine.labels:
            raise ArgumentError(f"the workflow has no label L{label}")
        try:
            output = {"ok": True, "label": label, "result": _run_label(engine, label, frame)}
        except Exception as error:  # the runtime's exceptions have no common base class
            raise _convert_runtime_error(error) from None
        return {**output, "trace": engine.trace_events} if engine.trace_enabled else output


def _combine_limits(profile_limits: Mapping[str, int], limits: Mapping[str, int]) -> dict[str, int]:
    """Return the lower of each pair of limits."""
    combined_limits = dict(profile_limits)
    for name, limit in limits.items():
        if limit or name == "max_adapter_calls":  # for the others, AINL reads 0 as no limit
            combined_limits[name] = min(limit, combined_limits.get(name, limit))
    return combined_limits


def _run_label(engine: Any, label: str, frame: dict[str, Any]) -> object:
    if engine.runtime_async:
        return asyncio.run(engine.run_label_async(label, frame=frame))
    return engine.run_label(label, frame=frame)


def _convert_runtime_error(error: Any) -> Error:
    """Return the keyrail error to report for `error`, an exception from AINL's runtime."""
    message = str(error).replace(QUOTE_MARKER, "")
    cause = next(
        (
            exception.error
            for exception in _iterate_causes(error)
            if isinstance(exception, RedisAdapterError)
        ),
        None,
    )
    has_location = isinstance(error, AinlRuntimeError)
    if cause is None:
        cause = PolicyError(message) if "capability gate" in message else WorkflowError(message)
    elif has_location:
        cause.reason += f", at step {error.step_index + 1} of L{error.label}"
    is_first_step = not has_location or (error.step_index == 0 and len(error.stack) == 1)
    if is_first_step or cause.outcome is not Outcome.NOT_RUN:
        return cause
    # The outcome not_run would tell the caller that it is safe to repeat the whole workflow.
    error_class = type(cause) if isinstance(cause, PolicyError | ArgumentError) else WorkflowError
    return error_class(f"earlier steps ran before this failure: {cause}", outcome=Outcome.RAN)


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
