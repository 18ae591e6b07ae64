"""Search index definitions, and their confinement to a client's scope.

The server's indexes are global, and the reply of an aggregation contains no keys that could be
checked. The name of an index on the server therefore includes the key prefix that it covers:
`shop:product:#catalogue` covers `shop:product:`, whichever client created it. A client that may
read that prefix may read everything in the index, and any other client cannot refer to it.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Generic, overload

from keyrail.catalog import CommandSpec
from keyrail.commands.base.command import Command, R, build_scoped_command
from keyrail.commands.base.key import Key, T, TypedKey
from keyrail.commands.base.scope import Scope, decode_name
from keyrail.commands.json.values import get_document_codec
from keyrail.commands.search.fields import SearchField, VectorField
from keyrail.commands.search.queries import Query, build_word_query
from keyrail.errors import ArgumentError, ConfigError, PolicyError

# The server would parse a hash field with one of these names as an option of the preceding field,
# so such a field is sorted to the start of the schema.
_FIELD_OPTION = re.compile(
    r"(?i)weight|nostem|phonetic|separator|casesensitive|withsuffixtrie|sortable|unf|noindex"
    r"|indexempty|indexmissing"
)


class Index(Generic[T]):
    """The base class of `HashIndex` and `JsonIndex`. `T` is the type of the documents."""

    on_json: ClassVar[bool]

    def __init__(self, name: str, keys: str | Key[Any], fields: Iterable[SearchField]) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
            raise ConfigError(
                f"name must be a non-empty str of letters, digits, '_', '.' and '-', not {name!r}"
            )
        self.name = name
        self.prefix = keys.template.partition("{")[0] if isinstance(keys, Key) else keys
        if not isinstance(self.prefix, str) or not self.prefix:
            raise ConfigError(
                "keys must be a non-empty prefix, or a Key whose template starts with literal text"
                f" (got {type(keys).__name__})"
            )
        field_list = list(fields)
        self.fields = {field.name: field for field in field_list if isinstance(field, SearchField)}
        if not field_list or len(self.fields) != len(field_list):
            raise ConfigError(
                "fields must contain one or more search fields with distinct names"
                f" (got {len(field_list)} items and {len(self.fields)} distinct search fields)"
            )
        field_list.sort(
            key=lambda field: not _FIELD_OPTION.fullmatch(field.get_source(self.on_json))
        )
        self.schema = [
            argument for field in field_list for argument in field.build_definition(self.on_json)
        ]
        self._qualified_name = f"{self.prefix}#{name}"

    def matches(self, text: str) -> Query:
        """Return a query that matches every word of `text`, each in any of the text fields."""
        return build_word_query("", text)

    def decode_document(self, raw_fields: dict[bytes, bytes]) -> T:
        """Convert the stored fields of a search result to a document."""
        raise NotImplementedError

    def get_field_name(self, field: SearchField) -> str:
        """Return the name of `field`, or raise ArgumentError if it is not in this index."""
        if not isinstance(field, SearchField) or field.name not in self.fields:
            actual_field = repr(field) if isinstance(field, SearchField) else type(field).__name__
            raise ArgumentError(
                f"field must be one of the index's fields: {list(self.fields.values())}"
                f", not {actual_field}"
            )
        return field.name

    def build_command(
        self,
        spec: CommandSpec,
        args: Callable[[Scope], Sequence[Any]] | Sequence[Any],
        parse: Callable[[Scope, Any], R],
    ) -> Command[R]:
        """Build a command on this index, which requires read access to all of its keys."""

        def bind_scope(scope: Scope) -> Command[R]:
            key_prefix = scope.prefix + self.prefix
            if not scope.allows_name(key_prefix):
                reason = "the index covers keys outside Policy.allow_prefixes"
                raise PolicyError(reason, command=spec.name)
            if "\0" in key_prefix:  # the server would truncate the prefix
                raise ArgumentError("an index's namespace and prefix cannot contain NUL")
            scoped_args = args(scope) if callable(args) else args
            return Command(
                spec, (self._qualified_name, *scoped_args), lambda reply: parse(scope, reply)
            )

        return build_scoped_command(spec, bind_scope)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class HashIndex(Index[dict[str, str]]):
    """An index over hashes. Returned documents omit their vector fields.

    Args:
        name: The name of the index.
        keys: The prefix of the indexed keys, or a `Key` whose template starts with that prefix.
        fields: The fields to index.

    Raises:
        ConfigError: If `name` is invalid, the prefix or `fields` is empty, or field names repeat.
    """

    on_json = False

    def __init__(self, name: str, keys: str | Key[Any], fields: Iterable[SearchField]) -> None:
        super().__init__(name, keys, fields)
        vector_fields = (field for field in self.fields.values() if isinstance(field, VectorField))
        self._vector_sources = {field.get_source(on_json=False).encode() for field in vector_fields}

    def decode_document(self, raw_fields: dict[bytes, bytes]) -> dict[str, str]:
        for name in self._vector_sources:
            raw_fields.pop(name, None)
        return {decode_name(name): value.decode() for name, value in raw_fields.items()}


class JsonIndex(Index[T]):
    """An index over JSON documents.

    Args:
        name: The name of the index.
        keys: The prefix of the indexed keys, or a `Key` whose template starts with that prefix. The
            codec of a `Key` decodes the returned documents.
        fields: The fields to index.

    Raises:
        ConfigError: If `name` is invalid, the prefix or `fields` is empty, or field names repeat.
    """

    on_json = True

    @overload
    def __init__(self, name: str, keys: Key[T], fields: Iterable[SearchField]) -> None: ...
    @overload
    def __init__(
        self: "JsonIndex[Any]", name: str, keys: str, fields: Iterable[SearchField]
    ) -> None: ...
    def __init__(self, name: str, keys: str | Key[Any], fields: Iterable[SearchField]) -> None:
        super().__init__(name, keys, fields)
        sample_key = TypedKey("", keys.codec) if isinstance(keys, Key) else ""
        self._decode: Callable[[bytes], T] = get_document_codec(sample_key).decode

    def decode_document(self, raw_fields: dict[bytes, bytes]) -> T:
        return self._decode(raw_fields[b"$"])
