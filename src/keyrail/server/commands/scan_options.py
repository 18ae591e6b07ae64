"""Argument parsing for SCAN, HSCAN, SSCAN and ZSCAN."""

from collections.abc import Iterable, Sequence

from keyrail.server.algorithms import glob
from keyrail.server.protocol.arguments import OptionReader, require_int64
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError


def parse_cursor(argument: bytes) -> int:
    if not argument.isdigit() or len(argument) > 20 or int(argument) >> 64:
        raise CommandError("ERR invalid cursor")
    return int(argument)


class ScanOptions:
    """The MATCH and COUNT options, plus TYPE, NOVALUES or NOSCORES if in `allowed_options`."""

    def __init__(self, arguments: Sequence[bytes], *allowed_options: bytes) -> None:
        self.count = 10
        self.type_name: bytes | None = None
        self.names_only = False
        self._pattern = b"*"
        options = OptionReader(arguments)
        for option in options:
            if option == b"COUNT":
                self.count = require_int64(options.read_value())
                if self.count < 1:
                    raise CommandError(SYNTAX_ERROR)
            elif option == b"MATCH":
                self._pattern = options.read_value()
            elif option == b"NOVALUES" and option not in allowed_options:
                raise CommandError("ERR NOVALUES option can only be used in HSCAN")
            elif option not in allowed_options:
                raise CommandError(SYNTAX_ERROR)
            elif option == b"TYPE":
                self.type_name = options.read_value().lower()
            else:
                self.names_only = True

    def filter_matches(self, members: Iterable[bytes]) -> list[bytes]:
        if self._pattern == b"*":
            return list(members)
        return list(filter(glob.compile_pattern(self._pattern), members))
