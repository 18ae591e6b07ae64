"""The `transaction` verb, which runs other verbs in one MULTI/EXEC."""

from collections.abc import Sequence
from typing import Any

from keyrail.adapter.argument_types import Steps
from keyrail.adapter.errors import TransactionError, describe
from keyrail.adapter.output import Json, OutputBudget
from keyrail.adapter.verb import Plan, Verb, VerbContext, get_verb, verb
from keyrail.client import Call
from keyrail.errors import ArgumentError, Error, Outcome, PolicyError

_OUTCOME_PRECEDENCE = (Outcome.UNKNOWN, Outcome.RAN, Outcome.NOT_RUN)


@verb("EXEC")
async def transaction(context: VerbContext, budget: OutputBudget, steps: Steps) -> Json:
    """Run several verbs atomically. All steps are validated before any is sent.

    If a step fails on the server, the other steps are not rolled back.
    """
    core, restrictions = context
    if len(steps) > (max_steps := core.guard.policy.max_batch_commands):
        raise PolicyError(f"{len(steps):,} steps exceed Policy.max_batch_commands ({max_steps:,})")
    verbs: list[Verb] = []
    calls: dict[int, Call[Any]] = {}
    # These need the server, so they run only after every other step has passed the guard.
    deferred_steps = []
    dry_runs: dict[int, Call[Any]] = {}
    try:
        for index, (name, step_args) in enumerate(steps):
            verbs.append(step_verb := get_verb(name))
            if not restrictions.is_empty:
                restrictions.check_verb(step_verb.name)
            if step_verb.is_procedure:
                if step_verb.build_step is None:
                    raise ArgumentError(f"a transaction cannot contain {step_verb.name}")
                args = step_verb.bind_with_defaults(step_args)
                deferred_steps.append((index, step_verb.build_step, args))
                continue
            command = step_verb.build_command(context, budget, args := step_verb.bind(step_args))
            calls[index] = core.guard.prepare_call(
                command.step if isinstance(command, Plan) else command
            )
            if not restrictions.is_empty and (
                dry_run := restrictions.build_dry_run(
                    step_verb.name, step_verb.name_arguments(args)
                )
            ):
                dry_runs[index] = core.guard.prepare_call(dry_run)
        for index, build_step, args in deferred_steps:
            calls[index] = core.guard.prepare_call(await build_step(core, budget, *args))
        if dry_runs:  # EXEC cannot abort, so a step that it would refuse is detected beforehand
            await core.router.send_calls(list(dry_runs.values()))
            for index in dry_runs:
                dry_runs[index].result()
    except Error as error:
        error.reason = f"step {index + 1}: {error.reason}"
        error.args, error.outcome = (error.reason,), Outcome.NOT_RUN
        raise
    ordered_calls = [calls[index] for index in range(len(steps))]
    await core.router.send_calls(ordered_calls, atomic=True)
    results = list(map(_get_result_or_error, ordered_calls))
    if any(isinstance(result, Error) for result in results):
        raise _make_transaction_error(verbs, results)
    return {"ok": True, "results": results}


def _get_result_or_error(call: Call[Any]) -> object:
    try:
        return call.result()
    except Error as error:
        return error


def _make_transaction_error(verbs: Sequence[Verb], results: Sequence[object]) -> TransactionError:
    steps = [
        {"verb": step_verb.name, "outcome": str(result.outcome), "error": describe(result)}
        if isinstance(result, Error)
        else {"verb": step_verb.name, "outcome": str(Outcome.RAN), "result": result}
        for step_verb, result in zip(verbs, results, strict=True)
    ]
    outcomes = {step["outcome"] for step in steps}
    outcome = next(candidate for candidate in _OUTCOME_PRECEDENCE if candidate in outcomes)
    failures = [
        (failed_step_number, result)
        for failed_step_number, result in enumerate(results, 1)
        if isinstance(result, Error)
    ]
    step_number, first_error = failures[0]
    summary = f"{len(failures)} of {len(steps)} steps failed"
    reason = f"{summary}, the first being step {step_number}: {first_error}"
    error = TransactionError(reason, outcome=outcome)
    error.steps = steps
    return error
