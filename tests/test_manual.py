"""Runs the demo and every ```python block of the manual, and checks the manual's references."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def run_program(program, **variables):
    """Run `program` with none of keyrail's environment variables except `variables`."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("KEYRAIL_", "AINL_"))
    }
    result = subprocess.run(
        [sys.executable, program],
        env=environment | variables,
        cwd=program.parent,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_demo_prints_expected_output(url):
    output = run_program(ROOT / "examples" / "catalogue.py", KEYRAIL_URL=url)
    assert "200 concurrent callers caused 1 query" in output
    assert "the price is 19.50" in output
    assert "basket holds [Product(id=1, name='Teapot', price=Decimal('19.50'))]" in output
    assert "Policy.allow_write is off (not_run)" in output


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if PYTHON_BLOCK.search(page.read_text("utf-8"))],
    ids=lambda path: path.name,
)
def test_python_blocks_of_each_page_run(page, tmp_path):
    program = tmp_path / "page.py"
    program.write_text("\n".join(PYTHON_BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    run_program(program)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_each_guarantee_names_tests_that_exist():
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    test_names = re.findall(
        r"`(test_\w+)`", (ROOT / "docs/reference/guarantees.md").read_text("utf-8")
    )
    assert test_names
    assert [name for name in test_names if f"def {name}(" not in sources] == []


def test_each_troubleshooting_message_is_in_the_source():
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    page = (ROOT / "docs/guide/troubleshooting.md").read_text("utf-8")
    messages = re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE)
    assert messages
    assert [message for message in messages if message not in sources] == []
