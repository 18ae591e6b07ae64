"""Runs seeded random command sequences on keyrail's engine and on Redis, and compares them.

A template is a command with `{placeholders}`, each replaced by a random value from its list.
Replies and keyspace notifications must match. A `~` prefix on a template compares its reply in any
order, and a `?` prefix compares only the types in its reply.
"""

import string

from hypothesis import given, settings
from hypothesis import strategies as st

from harness.differential import normalize_order, normalize_to_types

_NORMALIZERS = {"~": normalize_order, "?": normalize_to_types}
_COMMANDS_PER_SEQUENCE = 60


def _split_lines(text):
    return list(filter(None, map(str.strip, text.splitlines())))


def compare_sequences(
    connect_differential, templates, placeholder_values, *, setup="", checks="", examples=25
):
    """Assert that keyrail matches Redis on random command sequences built from `templates`.

    `examples` is the number of sequences, and `placeholder_values` lists the values of each
    placeholder. Each sequence flushes both servers, runs the `setup` commands first and the
    `checks` commands last.
    """
    differential, subscriber = connect_differential(), connect_differential()
    differential("CONFIG SET notify-keyspace-events KAn")
    subscriber("PSUBSCRIBE *")

    @settings(max_examples=examples)
    @given(st.randoms(use_true_random=True))
    def run_sequence(rng):
        differential("FLUSHALL")
        differential.run_commands(setup)
        _read_notifications(differential, subscriber)  # discard any left by a failed sequence
        for template in rng.choices(_split_lines(templates), k=_COMMANDS_PER_SEQUENCE):
            parts = string.Formatter().parse(template.lstrip("~?"))
            line = "".join(
                text + (str(rng.choice(placeholder_values[name])) if name else "")
                for text, name, *_ in parts
            )
            differential(line, normalize=_NORMALIZERS.get(template[0]))
            keyrail_events, redis_events = _read_notifications(differential, subscriber)
            assert keyrail_events == redis_events, (
                f"{line}\n keyrail: {keyrail_events}\n redis:   {redis_events}"
            )
        differential.run_commands(checks)

    run_sequence()


def _read_notifications(differential, subscriber):
    differential("PUBLISH marker end")
    return _read_until_marker(subscriber.keyrail_client), _read_until_marker(
        subscriber.redis_client
    )


def _read_until_marker(client):
    events = []
    while (message := getattr(reply := client.read(), "value", reply))[2] != b"marker":
        events.append(message[2:])
    return events
