"""Labels, and the filters that select series by label.

The server's label index has no namespaces, and its filters have no quoting. Therefore:

- Each series created in a namespace gets a hidden label with that namespace, and each query filters
  by that label. `shop` and `shop:eu` are then as separate as `shop` and `shop2`.
- Filter syntax in a label is percent-encoded. So are option names, which the server searches for
  among all of a command's arguments. Other labels are stored unchanged.
- Every series in a reply is checked again, by key and by labels. This enforces the prefix policy,
  and drops a series that was renamed out of the namespace or that only shares its name with a match
  in another database.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from keyrail.commands.base.arguments import to_list
from keyrail.commands.base.replies import split_columns
from keyrail.commands.base.scope import Scope, decode_name
from keyrail.errors import ArgumentError
from keyrail.serialization.text import describe_text

Labels = Mapping[str, str]
LabelFilter = Mapping[str, str | Iterable[str]]
"""Maps each label name to one value or several."""

OPTION_NAME = re.compile(
    r"(?ai)(?:RETENTION|ENCODING|(?:UN)?COMPRESSED|CHUNK_SIZE|DUPLICATE_POLICY|ON_DUPLICATE|IGNORE"
    r"|TIMESTAMP|LABELS)\Z"
)
_NAMESPACE_LABEL = "__keyrail_namespace__"
_FILTER_SYNTAX = re.compile(r"""[(),=!"'\0]|%(?=[0-9A-Fa-f]{2})""")


def encode_labels(scope: Scope, labels: Labels | None) -> list[str]:
    """Return the LABELS option, which must be the last option of its command."""
    args = [
        argument
        for name, value in _get_label_items(labels)
        for argument in (_encode_label_name(name), _escape_label_text(value))
    ]
    if scope.prefix:
        args += _NAMESPACE_LABEL, _escape_label_text(scope.prefix)
    return ["LABELS", *args]


def parse_labels(reply: Any) -> dict[str, str]:
    """Return the labels of a series, unescaped and without the namespace label."""
    pairs = zip(*split_columns(reply), strict=True)
    labels = {unquote(decode_name(name)): unquote(decode_name(value)) for name, value in pairs}
    labels.pop(_NAMESPACE_LABEL, None)
    return labels


class LabelSelector:
    """Selects the series that match a value of each `where` label, and no value of `exclude`."""

    def __init__(self, where: LabelFilter, exclude: LabelFilter | None) -> None:
        self._included = _encode_filter(where)
        self._excluded = {
            name: values for name, values in _encode_filter(exclude).items() if values
        }
        if not self._included:
            raise ArgumentError("where must contain at least one label")
        self.matches_nothing = not all(self._included.values())

    def build_arguments(self, scope: Scope) -> list[str]:
        """Return the last arguments of a label query."""
        filters = [
            f"{name}{operator}({','.join(values)})"
            for operator, label_filter in (
                ("=", self._get_required_labels(scope)),
                ("!=", self._excluded),
            )
            for name, values in label_filter.items()
        ]
        return ["WITHLABELS", "FILTER", *filters]

    def iterate_matches(
        self, scope: Scope, reply: Any
    ) -> Iterable[tuple[str, dict[str, str], Any]]:
        """Yield (key, labels, data) for each series in `reply` that the client may access."""
        required_labels = self._get_required_labels(scope)
        rows = (
            ((key, *columns) for key, columns in reply.items())
            if isinstance(reply, dict)
            else reply
        )
        for key, labels, *_, sample_data in rows:
            names, values = (map(decode_name, column) for column in split_columns(labels))
            series_labels = dict(zip(names, values, strict=True))
            if (
                scope.allows_name(decode_name(key))
                and all(
                    series_labels.get(name) in label_values
                    for name, label_values in required_labels.items()
                )
                and not any(
                    series_labels.get(name) in label_values
                    for name, label_values in self._excluded.items()
                )
            ):
                yield scope.strip_namespace(key), parse_labels(labels), sample_data

    def _get_required_labels(self, scope: Scope) -> dict[str, set[str]]:
        if not scope.prefix:
            return self._included
        return self._included | {_NAMESPACE_LABEL: {_escape_label_text(scope.prefix)}}


def _encode_filter(label_filter: LabelFilter | None) -> dict[str, set[str]]:
    return {
        _encode_label_name(name): set(map(_escape_label_text, to_list(values)))
        for name, values in _get_label_items(label_filter)
    }


def _get_label_items(labels: Mapping[str, Any] | None) -> Iterable[tuple[str, Any]]:
    if not isinstance(labels, Mapping | None):
        raise ArgumentError(
            f"labels must be a mapping of names to str, not {type(labels).__name__}"
        )
    return labels.items() if labels else ()


def _encode_label_name(name: str) -> str:
    if name == _NAMESPACE_LABEL:
        raise ArgumentError(f"the label name {_NAMESPACE_LABEL} is reserved by keyrail")
    return _escape_label_text(name)


def _escape_label_text(text: object) -> str:
    if not isinstance(text, str) or not text:
        raise ArgumentError(
            f"each label name and label value must be a non-empty str, not {describe_text(text)}"
        )
    if OPTION_NAME.match(text):
        return f"%{ord(text[0]):02X}{text[1:]}"
    return str.__str__(_FILTER_SYNTAX.sub(lambda match: f"%{ord(match[0]):02X}", text))
