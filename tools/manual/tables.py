r"""Unescape `\|` in a table's code spans. GitHub needs the backslash, and MkDocs would show it."""

import re

TABLE_ROW = re.compile(r"^\|.*", re.MULTILINE)
CODE_SPAN = re.compile(r"`[^`]*`")


def unescape_pipes(row: re.Match[str]) -> str:
    return CODE_SPAN.sub(lambda span: span[0].replace(r"\|", "|"), row[0])


def on_page_markdown(markdown: str, **_: object) -> str:
    return TABLE_ROW.sub(unescape_pipes, markdown)
