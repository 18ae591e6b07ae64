"""Parse and format numbers exactly as Redis does."""

import math
import re
from fractions import Fraction

INT64_MIN = -(1 << 63)
INT64_MAX = (1 << 63) - 1

_DECIMAL = re.compile(rb"[+-]?(?:(\d++\.?\d*+|\.\d++)(?:e[+-]?\d++)?|inf(?:inity)?)", re.I)
_HEXADECIMAL = re.compile(rb"[+-]?0x(?:[\da-f]++\.?[\da-f]*+|\.[\da-f]++)(?:p[+-]?\d{1,5})?", re.I)
_LONG_DOUBLE = re.compile(rb"[+-]?(?:\d++\.?\d*+|\.\d++)(?:e[+-]?0*\d{1,4})?", re.I)
_LONG_DOUBLE_BITS = 64
_LONG_DOUBLE_LIMIT = 1 << 16384
_LONG_DOUBLE_DIGITS = 4000  # within what int() converts by default


def parse_integer(text: bytes) -> int | None:
    """Parse a 64-bit integer. Return None unless `text` is its canonical decimal form."""
    if len(text) < 19 and text.isdigit():
        return int(text) if text[0] != 48 or len(text) == 1 else None
    if len(text) > 20 or not text.removeprefix(b"-").isdigit():
        return None
    number = int(text)
    return number if INT64_MIN <= number <= INT64_MAX and b"%d" % number == text else None


def parse_double(text: bytes) -> float | None:
    """Parse a double, possibly infinite. Return None for NaN, out-of-range or invalid `text`."""
    if len(text) < 300 and text.isdigit():
        return float(text)
    if match := _DECIMAL.fullmatch(text):
        number = float(text)
        digits = match[1]
        if digits and (math.isinf(number) or (not number and digits.strip(b"0."))):
            return None
        return number
    try:
        return float.fromhex(text.decode()) if _HEXADECIMAL.fullmatch(text) else None
    except OverflowError:
        return None


def format_double(number: float) -> bytes:
    """Return the shortest text that parses back to `number`, in Redis's notation."""
    if number.is_integer() and abs(number) <= 1 << 62:
        return b"%d" % number if number or math.copysign(1, number) > 0 else b"-0"
    text = repr(number)
    if 1e-3 <= abs(number) < 1e4 or not math.isfinite(number):
        return text.encode()
    sign = "-" if number < 0 else ""
    return (sign + _format_digits(text.lstrip("-"))).encode()


def _format_digits(text: str) -> str:
    mantissa, _, exponent_text = text.partition("e")
    integer_part, _, fraction = mantissa.partition(".")
    digits = (integer_part + fraction).lstrip("0")
    scale = int(exponent_text or 0) - len(fraction)  # the number is digits * 10**scale
    exponent = scale + len(digits) - 1
    if 0 <= scale < 8:
        return digits + "0" * scale
    if -7 < scale < 0:
        return text if not exponent_text else "0." + digits.zfill(-scale)
    return f"{digits[0]}.{digits[1:]}".rstrip(".") + f"e{exponent:+d}"


def parse_long_double(text: bytes) -> Fraction | float | None:
    """Parse `text` as a C long double, the type in which INCRBYFLOAT computes.

    Return an exact Fraction, an infinite float, or None if `text` is invalid.
    """
    if len(text) <= _LONG_DOUBLE_DIGITS and _LONG_DOUBLE.fullmatch(text):
        number = _to_long_double(Fraction(text.decode()))
        return number if abs(number) < _LONG_DOUBLE_LIMIT else None
    double = parse_double(text)
    return double if double is None or math.isinf(double) else Fraction(double)


def add_long_doubles(
    left_operand: Fraction | float, right_operand: Fraction | float
) -> bytes | None:
    """Return `left_operand + right_operand` with up to 17 decimal places, or None if not finite."""
    if isinstance(left_operand, float) or isinstance(right_operand, float):
        return None
    total = _to_long_double(left_operand + right_operand)
    if abs(total) >= 10**_LONG_DOUBLE_DIGITS:
        return None
    scaled_total = round(total * 10**17)
    integer_part, fraction = divmod(abs(scaled_total), 10**17)
    text = (b"%d.%017d" % (integer_part, fraction)).rstrip(b"0").rstrip(b".")
    return b"-" + text if scaled_total < 0 else text


def _to_long_double(number: Fraction) -> Fraction:
    numerator, denominator = abs(number.numerator), number.denominator
    if numerator.bit_length() <= _LONG_DOUBLE_BITS and not denominator & (denominator - 1):
        return number
    shift = _LONG_DOUBLE_BITS - numerator.bit_length() + denominator.bit_length()
    if abs(number) * Fraction(2) ** shift >= 1 << _LONG_DOUBLE_BITS:
        shift -= 1
    scale = Fraction(2) ** shift
    return round(number * scale) / scale
