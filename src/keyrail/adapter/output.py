"""Encode stored bytes as JSON data of bounded size.

Each call has one `OutputBudget`, which the steps of a transaction share. A value that exceeds the
remaining budget is replaced by a stub: a prefix of the value, and the call that reads the
remainder. A page of a collection ends early instead, so it contains a stub only for a value that
exceeds the whole budget.
"""

import binascii
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import msgspec

from keyrail.commands.base.command import Command, build_scoped_command

T = TypeVar("T")
Json = dict[str, Any]
ContinuationBuilder = Callable[[int], Json]
"""Takes the number of bytes already returned, and builds the call that reads the remainder."""

ITEM_OVERHEAD_BYTES = 4  # JSON quotes and separators, so that empty items also use budget
NO_CONTINUATION_HINT = "increase max_output_bytes to read the remainder"
STUB_BYTES = 128  # the size of a stub; truncating a shorter value would make it larger
_PREVIEW_DIVISOR = 16  # a preview uses at most this fraction of the budget


def bytes_to_json(raw_value: bytes) -> str | Json:
    """Return `raw_value` as a string if it is valid UTF-8, and otherwise as {"base64": ...}."""
    try:
        return raw_value.decode()
    except UnicodeDecodeError:
        return {"base64": binascii.b2a_base64(raw_value, newline=False).decode()}


def name_to_json(name: str) -> str | Json:
    return name if name.isascii() else bytes_to_json(name.encode(errors="surrogateescape"))


def build_next_call(verb: str, **args: object) -> Json:
    """Return the call that continues a truncated result, in the format of a transaction step."""
    arguments = {name: value for name, value in args.items() if value is not None}
    if isinstance(key := arguments.get("key"), str):
        arguments["key"] = name_to_json(key)
    return {"verb": verb, "args": arguments}


def build_page(items: Json, next_call: Json | None) -> Json:
    return {**items, "truncated": next_call is not None, "next": next_call}


def replace_parser(command: Command[Any], parse: Callable[[Any], object]) -> Command[Any]:
    """Return a copy of `command` whose raw reply is parsed by `parse`."""
    if (bind := command.bind) is not None:
        return build_scoped_command(command.spec, lambda scope: replace_parser(bind(scope), parse))
    return Command(command.spec, command.args, parse, command.block_seconds)


def map_result(command: Command[T], transform: Callable[[T], object]) -> Command[Any]:
    """Return a copy of `command` that applies `transform` to its parsed result."""
    parse, bind = command.parse, command.bind
    return msgspec.structs.replace(
        command,
        parse=lambda reply: transform(parse(reply)),
        bind=bind and (lambda scope: map_result(bind(scope), transform)),
    )


class OutputBudget(msgspec.Struct, gc=False):
    """The number of bytes of stored data that a result may contain, and the number used so far."""

    max_bytes: int
    used_bytes: int = 0

    @property
    def remaining_bytes(self) -> int:
        return max(0, self.max_bytes - self.used_bytes)

    def encode_value(
        self,
        raw_value: bytes | None,
        build_continuation: ContinuationBuilder | None = None,
        *,
        is_continuation: bool = False,
    ) -> Any:
        """Return the JSON for `raw_value` if it fits in the budget, and otherwise a stub.

        A stub contains a short preview, or as many bytes as fit if `is_continuation` is true.
        Without `build_continuation`, it has a hint instead of a next call.
        """
        if raw_value is None:
            return None
        size_bytes = len(raw_value)
        if self.used_bytes + size_bytes <= self.max_bytes or size_bytes <= STUB_BYTES:
            self.used_bytes += size_bytes + ITEM_OVERHEAD_BYTES
            return bytes_to_json(raw_value)
        prefix_size = self.remaining_bytes
        if not is_continuation:
            prefix_size = min(prefix_size, self.max_bytes // _PREVIEW_DIVISOR)
        prefix = _truncate_utf8(raw_value, prefix_size)
        self.used_bytes += len(prefix) + STUB_BYTES
        stub = {
            "truncated": True,
            "value": bytes_to_json(prefix),
            "next": build_continuation and build_continuation(len(prefix)),
        }
        return stub if build_continuation else {**stub, "hint": NO_CONTINUATION_HINT}

    def encode_value_from_offset(
        self, offset: int, remainder: bytes | None, verb: str, **args: object
    ) -> Any:
        """Encode a value's bytes from `offset`. The next call, if any, is `verb` further on."""

        def build_continuation(byte_count: int) -> Json:
            return build_next_call(verb, **args, offset=offset + byte_count)

        return self.encode_value(remainder, build_continuation, is_continuation=offset > 0)

    def encode_all_if_fits(self, raw_values: Sequence[bytes | None]) -> list[Any] | None:
        """Encode all of `raw_values` in one pass, or return None if they exceed the budget."""
        size = sum(map(len, filter(None, raw_values))) + ITEM_OVERHEAD_BYTES * len(raw_values)
        if self.used_bytes + size > self.max_bytes:
            return None
        self.used_bytes += size
        try:
            return [None if raw_value is None else raw_value.decode() for raw_value in raw_values]
        except UnicodeDecodeError:
            return [
                None if raw_value is None else bytes_to_json(raw_value) for raw_value in raw_values
            ]

    def encode_until_full(
        self,
        items: Iterable[T],
        get_size: Callable[[T], int],
        encode: Callable[[T], object],
        leading_items: Iterable[object] = (),
    ) -> list[Any]:
        """Return `leading_items`, which are encoded already, and as many of `items` as fit.

        The result has at least one item, so that paging advances.
        """
        encoded_items = list(leading_items)
        for item in items:
            if encoded_items and (
                not self.remaining_bytes or self.remaining_bytes < get_size(item) <= self.max_bytes
            ):
                break
            encoded_items.append(encode(item))
        return encoded_items

    def encode_values(
        self, raw_values: list[bytes], encode: Callable[[bytes], object]
    ) -> list[Any]:
        """Encode as many `raw_values` as fit, using the one-pass path if they all do."""
        return self.encode_all_if_fits(raw_values) or self.encode_until_full(
            raw_values, len, encode
        )


def _truncate_utf8(raw_value: bytes, size: int) -> bytes:
    """Return at most `size` bytes of `raw_value`, without splitting a UTF-8 character."""
    boundaries = (
        end for end in range(size, max(-1, size - 4), -1) if raw_value[end] & 0xC0 != 0x80
    )
    return raw_value[: next(boundaries, size)]
