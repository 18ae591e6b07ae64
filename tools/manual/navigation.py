"""Build the navigation from docs/index.md, so that the pages are listed once.

A `##` heading is a section, a `###` heading is a group within it, and a table row that starts with
a link is a page.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig

NavigationEntry = dict[str, "str | list[NavigationEntry]"]

HEADING_OR_PAGE = re.compile(r"^(?:(#{2,3}) (.+)|\| \[(.+?)\]\((.+?)\))", re.MULTILINE)


def parse_navigation(index_text: str) -> list[NavigationEntry]:
    navigation: list[NavigationEntry] = [{"Home": "index.md"}]
    open_lists = [navigation]
    for heading_marker, heading, title, path in HEADING_OR_PAGE.findall(index_text):
        if heading:
            del open_lists[len(heading_marker) - 1 :]
            children: list[NavigationEntry] = []
            open_lists[-1].append({heading: children})
            open_lists.append(children)
        else:
            open_lists[-1].append({title.replace("`", ""): path})
    return navigation


def on_config(config: MkDocsConfig) -> None:
    config.nav = parse_navigation(Path(config.docs_dir, "index.md").read_text("utf-8"))
