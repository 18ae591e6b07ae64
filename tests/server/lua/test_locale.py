"""`memory://` runs in the application's locale, which must not affect JSON or replies."""

import locale
import shutil
import subprocess

import pytest

from harness import programs

NUMERIC_LOCALE_SOURCE = (
    'LC_NUMERIC\ndecimal_point ","\nthousands_sep ""\ngrouping -1\nEND LC_NUMERIC\n'
)
CHARMAP_SOURCE = "<code_set_name> X\nCHARMAP\n<U002C> \\x2c\nEND CHARMAP\n"


@pytest.fixture
def decimal_comma(tmp_path, monkeypatch):
    if not shutil.which("localedef"):
        raise programs.MissingExecutableError("localedef was not found: install glibc's tools")
    (tmp_path / "numbers").write_text(NUMERIC_LOCALE_SOURCE)
    (tmp_path / "characters").write_text(CHARMAP_SOURCE)
    command = ["localedef", "-c", "-f", "./characters", "-i", "./numbers", "./comma"]
    subprocess.run(command, cwd=tmp_path, capture_output=True)  # warns of missing categories
    monkeypatch.setenv("LOCPATH", str(tmp_path))
    original_locale = locale.setlocale(locale.LC_NUMERIC)
    locale.setlocale(locale.LC_NUMERIC, "comma")
    yield
    locale.setlocale(locale.LC_NUMERIC, original_locale)


def test_decimal_comma_locale_does_not_affect_number_formats(differential, decimal_comma):
    for script in (
        "return {{double = 1.5}, {double = 0 * tonumber('-1')}}",
        "return cjson.encode({1.5, -2.5e-9, 1e100, -3, {[0.5] = 1}})",
        "local v = cjson.decode('[1.5, -2.5e1, 0.25]') return {v[1] * 4, v[2], v[3] * 4}",
        "redis.call('SET', 'k', 1.5) return redis.call('GET', 'k')",
    ):
        differential("EVAL", script, 0)
