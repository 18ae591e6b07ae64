"""cjson, cmsgpack, struct and bit, against real Redis."""

# ruff: noqa: E501 - one script to a line

import json
import struct

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

# Renders any values exactly, whatever the order of their keys.
FORMAT_VALUES = """
local function format_value(value)
  if type(value) == 'number' then return value ~= value and 'nan' or string.format('%.17g', value) end
  if type(value) ~= 'table' then return type(value) .. ':' .. tostring(value) end
  local parts = {}
  for key, member in pairs(value) do parts[#parts + 1] = format_value(key) .. '=' .. format_value(member) end
  table.sort(parts)
  return '{' .. table.concat(parts, ',') .. '}'
end
local function format_all(...) return select('#', ...) .. format_value({...}) end
"""

CJSON = r"""
cjson.encode({1, 'two', true, false, cjson.null, {}, {a={}}, 0.1, 1e100, 2^53, 1700000000000})
cjson.encode({name='a', id=1, tags={'x'}, [5]=1, [1.5]=2})
cjson.encode('"\\/\b\f\n\r\t\0\1\127\255')
cjson.encode(nil), cjson.encode({[1]=1, [4]=4}), cjson.encode({[10]=1}), cjson.encode({[0]=1})
cjson.encode({[11]=1})
cjson.encode({[true]=1})
cjson.encode(type)
cjson.encode(1/0)
cjson.encode()
cjson.encode(1, 2)
(function() local t = {} t[1] = t return cjson.encode(t) end)()
cjson.decode()
cjson.decode({})
cjson.decode(12)
cjson.decode(string.rep('[', 1001))
#cjson.encode(cjson.decode(string.rep('[', 1000) .. '1' .. string.rep(']', 1000)))
cjson.decode('null') == cjson.null, type(cjson.null), tostring(cjson.null), cjson._NAME
cjson.encode_sparse_array(), cjson.encode_sparse_array(true, 3, 4)
cjson.encode({[11]=1})
cjson.encode_max_depth(1), pcall(cjson.encode, {{}})
cjson.decode_max_depth(1), pcall(cjson.decode, '[[]]')
cjson.encode_number_precision(3), cjson.encode(1234.5)
cjson.encode_number_precision(15)
cjson.encode_number_precision('x')
cjson.encode_max_depth(1, 2)
cjson.encode_invalid_numbers(true), cjson.encode({1/0, -1/0, 0/0})
cjson.encode_invalid_numbers('null'), cjson.encode({1/0})
cjson.encode_invalid_numbers('maybe')
cjson.encode_keep_buffer('off'), cjson.encode_keep_buffer()
cjson.new().encode({{1234.5}})
"""

CMSGPACK = r"""
cmsgpack.pack(nil, true, false, type, cjson.null, {}, {1, nil, 3}, {a=1, b={2}}, {[0]=1}, {[1.5]=1})
cmsgpack.pack(0.5, 0.1, 1/0, -1/0, 1e300, 2^63, -2^63, 2^64, 1e-310, 2^-140, 0/0)
cmsgpack.pack()
(function() local t = {} t.x = t return cmsgpack.pack(t) end)()
redis.sha1hex(cmsgpack.pack(('x'):rep(31), ('x'):rep(32), ('x'):rep(255), ('x'):rep(256), ('x'):rep(65536)))
(function() local t = {} for i = 1, 70000 do t[i] = i end return redis.sha1hex(cmsgpack.pack(t)), #cmsgpack.unpack(cmsgpack.pack(t)) end)()
cmsgpack.unpack('')
cmsgpack.unpack()
cmsgpack.unpack('\221\255\255\255\255')
cmsgpack.unpack('\129\192\1')
cmsgpack.unpack_one('\1\2\3')
cmsgpack.unpack_one('\1\2\3', 2)
cmsgpack.unpack_one('\1\2\3', 3)
cmsgpack.unpack_one('\1\2\3', 4)
cmsgpack.unpack_one('\1\2\3', -1)
cmsgpack.unpack_limit('\1\2\3', 2)
cmsgpack.unpack_limit('\1\2\3', 5, 1)
cmsgpack.unpack_limit('\1\2\3', 0, 0)
cmsgpack.unpack_limit('\1\2\3', 0, 1)
cmsgpack.unpack_limit('\1\2\3')
"""

STRUCT = r"""
struct.pack('>HH<i4 x s c3 c0', 1, 2, -3, 'zero', 'abcdef', 'format_all')
struct.pack('!4 b i8 b h !b d', 1, 2, 3, 4, 5, 6.5)
struct.pack('c4', 'abc')
struct.pack('i')
struct.pack('i', 'x')
struct.pack('z', 1)
struct.pack('i33', 1)
struct.pack('!3i', 1)
struct.pack('i99999999999', 1)
struct.pack('>i16', -2)
struct.unpack('Bc0s', '\3abcdef\0rest')
struct.unpack('>H', '\0\1\2\3', 3)
struct.unpack('>H', '\0\1', 0)
struct.unpack('>H', '\0\1', -1)
struct.unpack('>H', '\0')
struct.unpack('s', 'abc')
struct.unpack('c0', 'abc')
struct.size('bhlTfdxc5i3'), struct.size('!bd')
struct.size('s')
struct.size('c0')
"""

BIT = r"""
bit.band(1, 3, 5), bit.bor(1, 2, 4, 8), bit.bxor(1, 3, 7), bit.band('12'), bit.tobit(2.5), bit.tobit(1/0)
bit.tohex(65535), bit.tohex(65535, -2147483648), bit.tohex(255, -4), bit.tohex(255, 0), bit.tohex(1, 99)
bit.band()
bit.band(1, 'x')
bit.lshift(1)
"""

JSON_TEXTS = [
    *("", " ", "{", "[1,]", "[1 2]", '{"a" 1}', '{"a":1,}', "{1:2}", '{"a":1 "b"}', "[1]x", "1 2"),
    *("nul", "nullx", "True", "[true false]", "[1 null]", "]", ",", "'a'", "\0\0", "[1]\0junk"),
    *("-", "-x", "+1", "+", "01", "0x1F", "0x", "1.", ".5", "-.5", "1e", "1e+2", "1E400", "[1.e1]"),
    *("inf", "-Infinity", "NaN", "in", "[-0]", "[1-2]", "1.2.3", "[1.2.3]", "1" * 300_000 + "x"),
    *('"a', '"\\', '"\\x"', '"\\u12"', '"\\ud800"', '"\\udc00"', '"\\ud83d\\u0041"', '"a\0b"'),
    *('"\\u0000\\u00e9\\u20ac\\ud83d\\ude00\\/"', '"raw\nline"', ' { "a\\n" : [ ] , "b" : { } } '),
]

documents = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=20), inner),
)
with_200_examples = settings(max_examples=200)


@pytest.fixture
def protocol():
    return 2


@pytest.fixture
def evaluate(differential):
    return lambda code, *arguments: differential(
        "EVAL", f"{FORMAT_VALUES}return format_all({code})", 0, *arguments
    )


@pytest.mark.parametrize(
    "lines", [CJSON, CMSGPACK, STRUCT, BIT], ids=["cjson", "cmsgpack", "struct", "bit"]
)
def test_library_calls_match_redis(evaluate, lines):
    for line in lines.strip().splitlines():
        evaluate(line)


@pytest.mark.parametrize("accept_invalid", ["on", "off"])
def test_cjson_decode_edge_cases_match_redis(evaluate, accept_invalid):
    evaluate("cjson.decode_invalid_numbers(ARGV[1])", accept_invalid)
    for text in JSON_TEXTS:
        evaluate("cjson.decode(ARGV[1])", text)


@with_200_examples
@given(documents, st.sampled_from([None, 1]), st.booleans())
def test_cjson_round_trip_matches_redis(evaluate, document, indent, ascii_only):
    text = json.dumps(document, indent=indent, ensure_ascii=ascii_only)
    evaluate("cjson.decode(ARGV[1])", text)
    evaluate("cjson.decode(cjson.encode(cjson.decode(ARGV[1])))", text)


@with_200_examples
@given(st.text('[]{}:,"\\u0d8 1.e-+xntrue', max_size=12))
def test_cjson_decode_of_random_text_matches_redis(evaluate, text):
    evaluate("cjson.decode(ARGV[1])", text)


@with_200_examples
@given(documents)
def test_cmsgpack_round_trip_matches_redis(evaluate, document):
    packed_document = msgspec.msgpack.encode(document)
    evaluate("cmsgpack.unpack(ARGV[1])", packed_document)
    evaluate("cmsgpack.unpack(cmsgpack.pack(cmsgpack.unpack(ARGV[1])))", packed_document)


@with_200_examples
@given(st.binary(max_size=12))
def test_cmsgpack_unpack_of_random_bytes_matches_redis(evaluate, data):
    evaluate("cmsgpack.unpack(ARGV[1])", data)


numbers = st.floats(allow_nan=False) | st.builds(
    lambda sign, power, offset: sign * 2.0**power + offset,
    st.sampled_from([1, -1]),
    st.integers(0, 64),
    st.integers(-2, 2),
)


@with_200_examples
@given(numbers, st.sampled_from("<>"), st.sampled_from([*"bBhHlLTiIfd", "i3", "I5", "i7"]))
def test_packed_numbers_match_redis(evaluate, number, byte_order, option):
    number = struct.pack("<d", number)
    value = "(struct.unpack('<d', ARGV[2]))"
    evaluate(f"cmsgpack.pack({value}), struct.pack(ARGV[1], {value})", byte_order + option, number)
    evaluate(f"struct.unpack(ARGV[1], struct.pack(ARGV[1], {value}))", byte_order + option, number)


@with_200_examples
@given(numbers | st.integers(-(2**33), 2**33), st.integers(-(2**33), 2**33))
def test_bit_operations_match_redis(evaluate, left_operand, right_operand):
    unary_calls = [f"bit.{name}(ARGV[1])" for name in ("tobit", "bnot", "bswap", "tohex")]
    binary_functions = ("band", "bor", "bxor", "lshift", "rshift", "arshift", "rol", "ror")
    calls = [*unary_calls, *(f"bit.{name}(ARGV[1], ARGV[2])" for name in binary_functions)]
    evaluate(", ".join(calls), repr(left_operand), right_operand)
