"""The `keyrail call` command."""

import os
from typing import Annotated

from cyclopts import Parameter

from keyrail.adapter.verb import VERBS
from keyrail.cli.adapter_support import (
    DEFAULT_FLAGS,
    AdapterFlags,
    exit_on_error,
    print_json,
    read_json,
    warn_if_in_memory,
)
from keyrail.errors import ArgumentError


def call(
    verb: str,
    /,
    *args: str,
    json: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    flags: AdapterFlags = DEFAULT_FLAGS,
) -> None:
    """Run one verb and print its result as JSON. Read-only without --redis-allow-write.

    Examples:

    ```
    keyrail call get session:42 --redis-url redis://localhost
    keyrail call set session:42 '{"a": 1}' 300 --redis-allow-write
    keyrail call set --json '{"key": "lock", "value": "a", "nx": true}' --redis-allow-write
    keyrail call scan 0 'session:*'
    keyrail call hmget user:1 '["name", "email"]'
    keyrail call transaction --json @steps.json --redis-allow-write
    ```

    Exit status: 0 success, 1 ran and failed, 2 bad input, 3 refused, 4 not run, 5 outcome unknown.

    Verbs:

    ```
    VERB_LIST
    ```

    Parameters
    ----------
    verb
        The name of the verb to run.
    args
        The verb's arguments. Values are passed as text, unchanged. Put -- before a value like -x.
    json
        The arguments as a JSON list or object instead: inline, as @FILE, or as - for standard
        input. For a transaction, its list of steps.
    """
    with exit_on_error(), flags.create_adapter() as adapter:
        warn_if_in_memory(adapter)
        if json is None:
            print_json(adapter.call(verb, list(map(_decode_argument, args))))
            return
        if args:
            raise ArgumentError(
                f"positional arguments cannot be combined with --json (got {len(args)})"
            )
        verb_args = read_json(json, "--json")
        is_step_list = verb.lower() == "transaction" and _is_list_of_objects(verb_args)
        print_json(adapter.call(verb, [verb_args] if is_step_list else verb_args))


def _decode_argument(argument: str) -> str | bytes:
    """Return `argument` as text, or as its original bytes if they are not valid UTF-8."""
    argument_bytes = os.fsencode(argument)
    return argument if argument_bytes == argument.encode(errors="replace") else argument_bytes


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


_USAGES = "\n    ".join(VERBS[name].usage for name in sorted(VERBS))
call.__doc__ = (call.__doc__ or "").replace("VERB_LIST", _USAGES)
