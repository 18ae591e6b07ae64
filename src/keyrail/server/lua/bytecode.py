"""Preserve the script's line number in an error from `return redis.call(...)`.

Lua discards the caller's frame in a tail call, unless the callee is written in C. Redis's
libraries are written in C, but keyrail's are written in Lua, so their errors would have no line
number. A tail call is always followed by a return of all results, so changing its opcode to a
plain call changes only the stack depth. The opcode is changed only where recursion cannot depend
on it: in the main chunk, and for callees reached through a global, which scripts cannot define.
"""

import struct

_GETGLOBAL, _GETTABLE, _CALL, _TAILCALL = 5, 6, 28, 29
_HEADER_SIZE = 12
_INT, _SIZE = struct.Struct("i"), struct.Struct("N")
_STRING_CONSTANT = 4
_CONSTANT_SIZES = {0: 0, 1: 1, 3: 8}  # nil, boolean, number


def remove_library_tail_calls(dump: bytes) -> bytes:
    """Return a rewritten copy of `dump`, the output of Lua 5.1's `string.dump`."""
    rewriter = _BytecodeRewriter(dump)
    rewriter.rewrite_function(is_main=True)
    return bytes(rewriter.data)


class _BytecodeRewriter:
    def __init__(self, dump: bytes) -> None:
        self.data = bytearray(dump)
        self._offset = _HEADER_SIZE

    def rewrite_function(self, is_main: bool) -> None:
        self._skip_string()  # source name
        self._offset += 2 * _INT.size + 4  # line range, then four counts
        size = self._read_integer(_INT) * 4
        _rewrite_instructions(
            memoryview(self.data)[self._offset : self._offset + size].cast("I"), is_main
        )
        self._offset += size
        for _ in range(self._read_integer(_INT)):
            self._skip_constant()
        for _ in range(self._read_integer(_INT)):
            self.rewrite_function(is_main=False)
        line_count = self._read_integer(_INT)
        self._offset += line_count * _INT.size
        for _ in range(self._read_integer(_INT)):  # local variables
            self._skip_string()
            self._offset += 2 * _INT.size
        for _ in range(self._read_integer(_INT)):  # upvalue names
            self._skip_string()

    def _read_integer(self, field: struct.Struct) -> int:
        value: int = field.unpack_from(self.data, self._offset)[0]
        self._offset += field.size
        return value

    def _skip_string(self) -> None:
        length = self._read_integer(_SIZE)
        self._offset += length

    def _skip_constant(self) -> None:
        constant_type = self.data[self._offset]
        self._offset += 1
        if constant_type == _STRING_CONSTANT:
            self._skip_string()
        else:
            self._offset += _CONSTANT_SIZES[constant_type]


def _rewrite_instructions(code: memoryview, is_main: bool) -> None:
    holds_library = [False] * 256  # by register
    for index, instruction in enumerate(code):
        opcode, register = instruction & 0x3F, instruction >> 6 & 0xFF
        if opcode == _TAILCALL and (is_main or holds_library[register]):
            code[index] += _CALL - _TAILCALL
        holds_library[register] = opcode == _GETGLOBAL or (
            opcode == _GETTABLE and holds_library[instruction >> 23]
        )
