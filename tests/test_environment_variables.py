"""Checks that the manual lists exactly the environment variables that the source reads."""

import re
from pathlib import Path

from keyrail.adapter import settings

ROOT = Path(__file__).parents[1]


def test_manual_lists_each_environment_variable_of_the_source():
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    expected = {*re.findall(r'"((?:KEYRAIL_|AINL_|PG)[A-Z_]+)"', sources)}
    expected.update(settings._VARIABLE_BY_OPTION.values())
    page = (ROOT / "docs/reference/environment.md").read_text("utf-8")
    first_column = " ".join(re.findall(r"^\| (`[^|]+)", page, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_column)) == expected
