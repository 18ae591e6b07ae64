"""Locate the key and channel names in a reply, under both RESP2 and RESP3."""

from collections.abc import Callable
from typing import Any

NameConverter = Callable[[bytes], bytes]
NameMapper = Callable[[Any, NameConverter], Any]
"""Returns a copy of a non-null reply in which each name has been converted."""


def _map_first_element(reply: list[Any], convert: NameConverter) -> list[Any]:
    return [convert(reply[0]), *reply[1:]]


def _map_all_elements(reply: list[bytes], convert: NameConverter) -> list[bytes]:
    return list(map(convert, reply))


def _map_scan_page(reply: list[Any], convert: NameConverter) -> list[Any]:
    return [reply[0], _map_all_elements(reply[1], convert)]


def _map_strings_or_keys(reply: Any, convert: NameConverter) -> Any:
    if type(reply) is dict:
        return {convert(name): value for name, value in reply.items()}
    return [convert(element) if type(element) is bytes else element for element in reply]


def _map_streams(reply: Any, convert: NameConverter) -> Any:
    if type(reply) is dict:
        return _map_strings_or_keys(reply, convert)
    return [_map_first_element(stream, convert) for stream in reply]


def _map_documents(reply: Any, convert: NameConverter) -> Any:
    if type(reply) is not dict:  # the fields of each document are in a nested array
        return _map_strings_or_keys(reply, convert)
    documents = [{**document, b"id": convert(document[b"id"])} for document in reply[b"results"]]
    return {**reply, b"results": documents}


REPLY_NAME_MAPPERS: dict[str, NameMapper] = {
    **dict.fromkeys(["BLPOP", "BRPOP", "BZPOPMAX", "BZPOPMIN"], _map_first_element),
    **dict.fromkeys(["BLMPOP", "BZMPOP", "LMPOP", "ZMPOP"], _map_first_element),
    **dict.fromkeys(["KEYS", "PUBSUB CHANNELS", "PUBSUB SHARDCHANNELS"], _map_all_elements),
    **dict.fromkeys(["PUBSUB NUMSUB", "PUBSUB SHARDNUMSUB"], _map_strings_or_keys),
    **dict.fromkeys(["XREAD", "XREADGROUP"], _map_streams),
    "SCAN": _map_scan_page,
    "FT.SEARCH": _map_documents,
}
"""By command name, for each command whose reply contains key or channel names."""
