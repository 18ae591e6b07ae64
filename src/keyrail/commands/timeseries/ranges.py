"""Read samples from one series, or from all series that match a label filter."""

from collections.abc import Callable, Sequence
from typing import Any, Generic

import msgspec

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.command import Command, build_noop_command, build_scoped_command
from keyrail.commands.base.durations import Duration
from keyrail.commands.base.key import AnyKey, T
from keyrail.commands.base.module_support import require_integer
from keyrail.commands.base.scope import Scope
from keyrail.commands.timeseries.labels import LabelFilter, LabelSelector
from keyrail.commands.timeseries.samples import (
    Aggregation,
    Sample,
    Timestamp,
    encode_aggregation,
    encode_timestamp,
    parse_sample,
    parse_samples,
)


class Series(msgspec.Struct, Generic[T], frozen=True):
    """The labels and the samples of one series in the result of `mget` or `mrange`."""

    labels: dict[str, str]
    data: T


def get(key: AnyKey) -> Command[Sample | None]:
    """Return the newest sample, or None if the series is empty. Raise ServerError if missing."""
    return Command(COMMAND_SPECS["TS.GET"], (key,), parse_sample)


def range(
    key: AnyKey,
    start: Timestamp | None = None,
    end: Timestamp | None = None,
    *,
    count: int | None = None,
    aggregation: Aggregation | None = None,
    bucket: Duration | None = None,
    align: Timestamp | None = None,
    reverse: bool = False,
) -> Command[list[Sample]]:
    """Return the first `count` samples from `start` to `end` inclusive.

    With `reverse`, the newest sample is first. With `aggregation`, the result has one sample for
    each non-empty `bucket`, whose timestamp is the start of the bucket. Buckets are aligned to the
    epoch, or to `align`.
    """
    args = (key, *_encode_range(start, end, count, aggregation, bucket, align))
    return Command(COMMAND_SPECS["TS.REVRANGE" if reverse else "TS.RANGE"], args, parse_samples)


def mget(
    where: LabelFilter, *, exclude: LabelFilter | None = None
) -> Command[dict[str, Series[Sample | None]]]:
    """Return the newest sample of each matching series in the namespace, by key.

    A series matches if it has one of the values of each label in `where`, and none in `exclude`.
    """
    return _build_label_query("TS.MGET", (), LabelSelector(where, exclude), parse_sample)


def mrange(
    where: LabelFilter,
    start: Timestamp | None = None,
    end: Timestamp | None = None,
    *,
    exclude: LabelFilter | None = None,
    count: int | None = None,
    aggregation: Aggregation | None = None,
    bucket: Duration | None = None,
    align: Timestamp | None = None,
    reverse: bool = False,
) -> Command[dict[str, Series[list[Sample]]]]:
    """Return the result of `range` for each series that matches as in `mget`, by key."""
    command_name = "TS.MREVRANGE" if reverse else "TS.MRANGE"
    range_args = _encode_range(start, end, count, aggregation, bucket, align)
    return _build_label_query(
        command_name, range_args, LabelSelector(where, exclude), parse_samples
    )


def _encode_range(
    start: Timestamp | None,
    end: Timestamp | None,
    count: int | None,
    aggregation: Aggregation | None,
    bucket: Duration | None,
    align: Timestamp | None,
) -> list[str | int]:
    args = [encode_timestamp(start, "-"), encode_timestamp(end, "+")]
    if count is not None:
        args += "COUNT", require_integer("count", count)
    if align is not None:
        args += "ALIGN", encode_timestamp(align, "-")
    args += encode_aggregation(aggregation, bucket)
    return args


def _build_label_query(
    command_name: str, args: Sequence[str | int], selector: LabelSelector, parse: Callable[[Any], T]
) -> Command[dict[str, Series[T]]]:
    def bind_scope(scope: Scope) -> Command[dict[str, Series[T]]]:
        def parse_reply(reply: object) -> dict[str, Series[T]]:
            matches = selector.iterate_matches(scope, reply)
            return {key: Series(labels, parse(sample_data)) for key, labels, sample_data in matches}

        return Command(
            COMMAND_SPECS[command_name], (*args, *selector.build_arguments(scope)), parse_reply
        )

    return (
        build_noop_command({})
        if selector.matches_nothing
        else build_scoped_command(COMMAND_SPECS[command_name], bind_scope)
    )
