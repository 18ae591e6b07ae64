"""Builds a small manual with the project's MkDocs configuration and hooks."""

import logging
import shutil
from pathlib import Path

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

ROOT = Path(__file__).parents[2]
FILES = {
    "docs/index.md": "## Guide\n\n### Basics\n\n| Page |\n|---|\n| [Start](guide/a.md) |\n",
    "docs/guide/a.md": (
        "# Start\n\n## `memory://` and co\n\n"
        "[App](../../examples/app.py) [Steps](../../CHANGELOG.md#upgrading)\n\n"
        "| Type |\n|---|\n| `str \\| None` |\n"
    ),
    "examples/app.py": "print('example')\n",
    "CHANGELOG.md": "# Changelog\n\n## Upgrading\n\n[Start](docs/guide/a.md#memory-and-co)\n",
}


def build_manual(repository, files):
    shutil.copy(ROOT / "mkdocs.yml", repository)
    (repository / "tools").symlink_to(ROOT / "tools")
    for name, text in files.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    # The default theme has far fewer files to copy, and validation does not depend on it.
    build(load_config(str(repository / "mkdocs.yml"), theme="readthedocs", plugins=[]))
    return repository / "build/manual"


def test_files_outside_docs_are_published_and_linked(tmp_path):
    site = build_manual(tmp_path, FILES)
    page = (site / "guide/a.html").read_text()
    assert 'href="../repository/examples/app.py.html"' in page
    assert 'href="../repository/CHANGELOG.html#upgrading"' in page
    assert "<code>str | None</code>" in page
    assert "Basics" in page
    assert "example" in (site / "repository/examples/app.py.html").read_text()
    assert "../guide/a.html#memory-and-co" in (site / "repository/CHANGELOG.html").read_text()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("docs/guide/a.md", "[Page](missing.md)"),
        ("docs/guide/a.md", "[Anchor](../index.md#missing)"),
        ("docs/guide/a.md", "[Example](../../examples/missing.py)"),
        ("CHANGELOG.md", "[Anchor](docs/guide/a.md#missing)"),
        ("docs/guide/missing.md", "# Not in the index"),
    ],
)
def test_broken_link_or_unlisted_page_fails_the_build(tmp_path, caplog, name, text):
    with caplog.at_level(logging.WARNING, "mkdocs"), pytest.raises(Abort):
        build_manual(tmp_path, FILES | {name: f"{FILES.get(name, '')}\n{text}\n"})
    assert "missing" in caplog.text
