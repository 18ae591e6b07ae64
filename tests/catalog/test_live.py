"""Compare the catalog with the COMMAND replies of real servers."""

import itertools

import pytest
import redis

from harness.servers import create_real_server
from keyrail.catalog import COMMAND_SPECS, Access, Risk
from keyrail.catalog.capabilities import VALKEY_FORK_VERSION, parse_version
from keyrail.catalog.permissions import get_acl_categories

OTHER_BUILDS = ["redis-7.2", "redis-8.8", "valkey-9.1"]
BUILDS = ["redis-7.4", *(pytest.param(build, marks=pytest.mark.lanes) for build in OTHER_BUILDS)]
CORE_SPECS = {
    name: spec for name, spec in COMMAND_SPECS.items() if "." not in name
}  # no module commands
FLAGS = set().union(*(spec.flags for spec in CORE_SPECS.values()))

# Argument lists that `generate_arguments` cannot derive from the catalog.
EXPLICIT_FORMS = {
    "XREAD": ["STREAMS a 0", "COUNT 1 BLOCK 5 STREAMS a b 0 0", "streams streams 0"],
    "XREADGROUP": ["GROUP g c STREAMS a >", "GROUP g c COUNT 1 NOACK STREAMS a b > >"],
    "SORT": ["a", "a STORE b", "a BY store LIMIT 0 1 GET # DESC store b"],
    "SORT_RO": ["a", "a BY nosort GET #"],
    "GEORADIUS": ["a 0 0 1 m", "a 0 0 1 m STORE b", "a 0 0 1 m COUNT 1 STOREDIST b"],
    "GEORADIUSBYMEMBER": ["a x 1 m", "a x 1 m STORE b"],
    "PFMERGE": ["a b", "a b c"],  # GETKEYS cannot take the form with no sources
    "MIGRATE": ["h 1 a 0 5", "h 1  0 5 AUTH p KEYS a b"],
}


class LiveServer:
    def __init__(self, build, port):
        self.product, version_text = build.split("-")
        self.version = parse_version(version_text)
        self.connection = redis.Connection(port=port, decode_responses=True, protocol=2)
        top_level_entries = self.send_command("COMMAND")
        entries = [
            *top_level_entries,
            *(subcommand for entry in top_level_entries for subcommand in entry[9]),
        ]
        self.commands = {entry[0].upper().replace("|", " "): entry for entry in entries}
        self.common_commands = [
            (spec, self.commands[name])
            for name, spec in CORE_SPECS.items()
            if name in self.commands
        ]
        # Administrative commands, which the client does not offer, differ between releases.
        self.is_reference = build == "redis-7.4"
        self.compared_commands = [
            pair for pair in self.common_commands if self.is_reference or pair[0].access != "none"
        ]

    def send_command(self, *args):
        self.connection.send_command(*args)
        try:
            return self.connection.read_response()
        except redis.ResponseError as error:
            return [str(error)]


@pytest.fixture(scope="module", params=BUILDS)
def live_server(request):
    with create_real_server(build=request.param) as server:
        yield LiveServer(request.param, server.port)


def test_catalog_has_every_command_of_the_reference_server(real_redis):
    assert LiveServer("redis-7.4", real_redis.port).commands.keys() - COMMAND_SPECS.keys() == set()


def test_server_supports_each_command_at_or_after_its_since_version(live_server):
    def is_expected(spec):
        if spec.since.startswith("valkey"):
            return live_server.product == "valkey"
        since = parse_version(spec.since)
        if live_server.product == "valkey" and since > VALKEY_FORK_VERSION:
            return spec.family == "hash"
        return live_server.version >= since

    # Valkey has some of Redis's later commands. Only those that the client offers are tracked.
    tracked_specs = [
        spec
        for spec in CORE_SPECS.values()
        if live_server.product == "redis" or spec.access is not Access.NONE or is_expected(spec)
    ]
    assert [
        spec for spec in tracked_specs if is_expected(spec) != (spec.name in live_server.commands)
    ] == []


def test_arities_match_the_server(live_server):
    assert [spec for spec, entry in live_server.compared_commands if spec.arity != entry[1]] == []


def test_flags_match_the_server(live_server):
    # Informational flags differ between releases. keyrail's behaviour depends on these three.
    compared_flags = FLAGS if live_server.is_reference else {"write", "readonly", "blocking"}
    assert [
        spec
        for spec, entry in live_server.compared_commands
        if (spec.flags ^ set(entry[2])) & compared_flags
    ] == []


def test_acl_categories_match_the_reference_server(real_redis):
    commands = LiveServer("redis-7.4", real_redis.port).common_commands
    assert {spec.name: get_acl_categories(spec) for spec, _ in commands} == {
        spec.name: {category.removeprefix("@") for category in entry[6]} for spec, entry in commands
    }


def test_commands_that_modify_keys_are_non_retryable_writes(live_server):
    for spec, entry in live_server.common_commands:
        modifies_key = any({"RW", "OW", "RM"} & set(key_spec[1]) for key_spec in entry[8])
        if "write" in entry[2] or (modifies_key and "readonly" not in entry[2]):
            assert (spec.name, spec.is_write, spec.is_retryable) == (spec.name, True, False)


def generate_arguments(spec):
    """Yield valid argument lists of several lengths, in which all arguments are distinct."""
    if spec.name in EXPLICIT_FORMS:
        yield from ([*spec.name.split(), *form.split(" ")] for form in EXPLICIT_FORMS[spec.name])
        return
    _, count_marker, count_column = spec.keys.text.partition("#")
    count_index, _, step = count_column.partition(":")
    stride = int(step or 1) if count_marker else 2 if spec.keys.text.count(":") == 2 else 1
    for extra_count, option_count in itertools.product(range(3) if spec.arity < 0 else [0], [0, 2]):
        if option_count and not count_marker:
            continue
        min_length = (
            max(abs(spec.arity), int(count_index) + 1 + stride) if count_marker else abs(spec.arity)
        )
        length = min_length + extra_count * stride + option_count
        args = [*spec.name.split(), *(f"a{index}" for index in range(len(spec.name_parts), length))]
        if count_marker:
            args[int(count_index)] = str(extra_count + 1)
        yield args


def test_key_positions_match_command_getkeys(live_server):
    checked_count = 0
    for spec, entry in live_server.common_commands:
        has_keys = any("not_key" not in key_spec[1] for key_spec in entry[8])
        assert (spec.name, bool(spec.keys)) == (spec.name, has_keys)
        for args in generate_arguments(spec) if has_keys else ():
            catalog_keys = [args[count_index] for count_index in spec.keys.find_indexes(args)]
            assert (args, sorted(catalog_keys)) == (
                args,
                sorted(live_server.send_command("COMMAND", "GETKEYS", *args)),
            )
            checked_count += 1
    assert checked_count > 300


def test_dangerous_commands_are_exposed_only_as_diagnostics_or_sort(live_server):
    for spec, entry in live_server.common_commands:
        if "@dangerous" in entry[6] and spec.access is not Access.NONE:
            is_diagnostic = spec.access is Access.ADMIN and not spec.is_write
            assert is_diagnostic or spec.name in ("SORT", "SORT_RO"), spec.name


def test_risk_is_consistent_with_access_level():
    offered_specs = [spec for spec in COMMAND_SPECS.values() if spec.access is not Access.NONE]
    assert {spec for spec in offered_specs if spec.risk is Risk.R3} == {
        spec for spec in offered_specs if spec.access is Access.ADMIN
    }
    assert [
        spec.name for spec in offered_specs if spec.access is Access.ADMIN and spec.is_write
    ] == ["FUNCTION LOAD"]
    assert all(
        spec.risk is Risk.R2
        for spec in offered_specs
        if spec.is_blocking or spec.access is Access.RAW
    )
    assert all(spec.keys for spec in offered_specs if spec.access is Access.RAW)
    assert all(spec.capability for spec in offered_specs if parse_version(spec.since) > (7, 2))


@pytest.mark.lanes
def test_every_core_command_exists_on_at_least_one_server():
    seen_names = set()
    for build in OTHER_BUILDS:
        with create_real_server(build=build) as server:
            seen_names |= LiveServer(build, server.port).commands.keys()
    assert CORE_SPECS.keys() - seen_names == set()
