"""Every operation returns the same typed result on every server, protocol and call mode."""

import inspect

import pytest

import keyrail
from harness import servers
from keyrail.catalog import COMMAND_SPECS, Access
from keyrail.client.registry import FAMILIES, iterate_operations
from tests.commands import cases, steps
from tests.commands.building import OPERATIONS, prepare_call

CALL_MODES = ["single", "batch", "transaction"]


def run_case(db, mode, case, convert):
    if mode == "single":
        return [step.call(db, convert) for step in case]
    with getattr(db, mode)() as batch:
        pending_results = [step.call(batch, convert) for step in case]
    return [pending_result.result() for pending_result in pending_results]


def check_cases(connect, url, mode, selected_cases):
    for title, case in selected_cases.items():
        for convert, convert_expected in [
            (steps.to_plain, steps.to_plain),
            (steps.to_typed, steps.to_boxed),
        ]:
            with connect(url, namespace=f"{title} {convert.__name__}") as db:
                for step, result in zip(case, run_case(db, mode, case, convert), strict=True):
                    assert steps.is_strict_match(
                        result, steps.map_leaves(step.expected, convert_expected)
                    ), (
                        step,
                        result,
                    )


def test_every_operation_returns_expected_result_on_each_server_type(connect, url):
    check_cases(connect, url, "batch", cases.SINCE_7_4)


@pytest.mark.parametrize("mode", CALL_MODES)
@pytest.mark.parametrize("protocol", [2, 3])
def test_every_operation_returns_expected_result_in_every_call_mode(
    connect, latest_redis_client, protocol, mode
):
    check_cases(connect, f"{latest_redis_client.url}?protocol={protocol}", mode, cases.SINCE_8_8)


@pytest.mark.parametrize("build", ["redis-7.2", "valkey-9.1"])
def test_every_operation_returns_expected_result_on_other_server_builds(build):
    with servers.create_real_server(build=build) as server:
        for db, protocol in enumerate([2, 3]):
            url = f"{server.url}/{db}?protocol={protocol}"
            check_cases(keyrail.connect, url, "batch", cases.SINCE_7_2)


def test_every_operation_has_a_test_case():
    excluded_modules = {
        "keyrail.commands.scripting",
        "keyrail.commands.raw",
    }  # tested with the guard
    modules = [name for name in FAMILIES if ".commands." in name and name not in excluded_modules]
    names = {
        operation.__name__
        for operation in iterate_operations(modules)
        if not inspect.iscoroutinefunction(operation)
    }
    assert names - {step.operation for step in cases.STEPS} == set()


def test_every_command_with_ordinary_access_is_sent_by_an_operation():
    sent_names = {
        prepare_call(step.call(OPERATIONS, steps.to_plain)).spec.name for step in cases.STEPS
    }
    replaced_command_names = {"EXPIRE", "EXPIREAT", "HEXPIRE", "HEXPIREAT"}
    core_families = {spec.family for name, spec in COMMAND_SPECS.items() if name in sent_names}
    ordinary_commands = {
        name
        for name, spec in COMMAND_SPECS.items()
        if spec.access is Access.ORDINARY and spec.family in core_families
    }
    client_command_names = {
        "SCAN",
        *(name for name in ordinary_commands if name.endswith("SUBSCRIBE")),
    }
    assert ordinary_commands - sent_names == replaced_command_names | client_command_names
