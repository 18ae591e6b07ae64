"""Every command handles invalid and extreme arguments without an internal error."""

import os
import random

from harness.differential import TaggedReply
from keyrail.server.factory import load_handlers

SETUP_COMMANDS = [
    "SET string 10",
    "RPUSH list a b c",
    "HSET hash a 1 b 2",
    "SADD set a b",
    "PFADD hll a",
]
SETUP_COMMANDS += ["ZADD zset 1 a 2 b", "XADD stream 1-1 a 1", "XGROUP CREATE stream a 0"]
KEYS = ["string", "list", "hash", "set", "zset", "stream", "hll", "absent"]
ARGUMENT_VALUES = [
    *KEYS,
    "a",
    "",
    "\xff\r\n",
    "*",
    "[",
    "-",
    "+",
    "(",
    "$",
    ">",
    "1-1",
    "nan",
    "inf",
    "1e308",
]
ARGUMENT_VALUES += [
    0,
    1,
    1,
    2,
    -1,
    2**31,
    2**63 - 1,
    -(2**63),
    2**64,
    "9" * 5000,
    "1e-320",
    "i64",
    "km",
]
ARGUMENT_VALUES += [
    "COUNT",
    "LIMIT",
    "FIELDS",
    "NX",
    "BY",
    "GET",
    "STORE",
    "MATCH",
    "LEFT",
    "MIN",
    "STREAMS",
    "WEIGHTS",
    "REV",
    "BIT",
    "RANK",
    "AND",
]
# These commands would suppress replies or close the test's own connections.
EXCLUDED_COMMANDS = {"CLIENT REPLY", "CONFIG SET", "CLIENT KILL", "CLIENT PAUSE"}
EXCLUDED_COMMANDS |= {"MIGRATE"}  # it would connect to random hosts


def test_fuzzed_arguments_never_cause_internal_error(driver, engine_client):
    rng = random.Random(1)
    for name in sorted(load_handlers().keys() - EXCLUDED_COMMANDS):
        command = driver.engine.commands.by_name_parts[tuple(name.encode().split())]
        for attempt in range(int(os.environ.get("KEYRAIL_ATTEMPTS", 60))):
            if attempt % 20 == 0:
                for setup_command in ("FLUSHALL", *SETUP_COMMANDS):
                    engine_client(setup_command)
            count = rng.randint(
                command.min_arguments, min(command.max_arguments, command.min_arguments + 4)
            )
            arguments = [rng.choice(KEYS), *rng.choices(ARGUMENT_VALUES, k=count)][
                : count - command.name_length
            ]
            if name in ("SETBIT", "BITFIELD") and 2**31 in arguments:
                continue  # valid, but 256 MB
            client = driver.connect()
            client.send(*name.split(), *arguments)
            assert client.session.blocked_command or client.received, (name, arguments)
            if client.received and isinstance(reply := client.read(), TaggedReply):
                assert "internal error" not in repr(reply), (name, arguments)
            client.close()
