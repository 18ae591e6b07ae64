"""Values and auxiliary data that modules save.

A 64-bit ID holds the type's name, in 9 characters of 6 bits, and its encoding version. Each field
then has an opcode, so the data of any module can be read and written without understanding it.
"""

import string
import struct

from keyrail.server.rdb.errors import RdbError
from keyrail.server.rdb.primitives import RdbReader, encode_double, encode_length, encode_string
from keyrail.server.rdb.records import ModuleField, ModuleRecord

END, SIGNED, UNSIGNED, FLOAT, DOUBLE, STRING = range(6)
JSON_TYPE_NAME = "ReJSON-RL"
BLOOM_TYPE_NAME = "MBbloom--"

_NAME_ALPHABET = string.ascii_uppercase + string.ascii_lowercase + string.digits + "-_"
_VERSION_BITS = 10
_CHARACTER_SHIFTS = range(58, _VERSION_BITS - 1, -6)
_FLOAT = struct.Struct("<f")


def read_module_record(reader: RdbReader) -> ModuleRecord:
    module_id = reader.read_length()
    type_name = "".join(_NAME_ALPHABET[module_id >> shift & 63] for shift in _CHARACTER_SHIFTS)
    return ModuleRecord(type_name, module_id % (1 << _VERSION_BITS), _read_fields(reader))


def _read_fields(reader: RdbReader) -> list[ModuleField]:
    fields = []
    value: int | float | bytes
    while (opcode := reader.read_length()) != END:
        if opcode in (SIGNED, UNSIGNED):
            value = reader.read_length()
        elif opcode == FLOAT:
            [value] = _FLOAT.unpack(reader.read_bytes(_FLOAT.size))
        elif opcode == DOUBLE:
            value = reader.read_double()
        elif opcode == STRING:
            value = reader.read_string()
        else:
            raise RdbError(f"unknown opcode {opcode} in a module's data", reader.offset - 1)
        fields.append(ModuleField(opcode, value))
    return fields


def encode_module_record(record: ModuleRecord) -> list[bytes]:
    module_id = record.encoding_version
    for character, shift in zip(record.type_name, _CHARACTER_SHIFTS, strict=True):
        module_id |= _NAME_ALPHABET.index(character) << shift
    parts = [encode_length(module_id)]
    for opcode, value in record.fields:
        parts.append(encode_length(opcode))
        if isinstance(value, bytes):
            parts.append(encode_string(value))
        elif isinstance(value, int):
            parts.append(encode_length(value))
        else:
            parts.append(_FLOAT.pack(value) if opcode == FLOAT else encode_double(value))
    return [*parts, encode_length(END)]
