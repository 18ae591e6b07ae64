"""Convert a Google-style docstring to Markdown."""

import re
import textwrap

SECTION = re.compile(
    r"^(Args|Attributes|Raises|Returns|Yields|Examples?):\n((?: {4}.*\n|\n(?= {4}))+)", re.MULTILINE
)
LIST_SECTIONS = {"Args": "Parameters", "Attributes": "Attributes", "Raises": "Raises"}


def convert_docstring(docstring: str) -> str:
    return SECTION.sub(convert_section, docstring + "\n").strip()


def convert_section(section: re.Match[str]) -> str:
    title, body = section[1], textwrap.dedent(section[2])
    if title in LIST_SECTIONS:
        items = (item.partition(": ") for item in re.split(r"\n(?=\S)", body))
        return render_list(LIST_SECTIONS[title], {names: text for names, _, text in items})
    if title.startswith("Example"):
        return f"```{'pycon' if body.startswith('>>>') else 'py'}\n{body}```\n"
    return f"**{title}:** {' '.join(body.split())}\n"


def render_list(title: str, text_by_name: dict[str, str]) -> str:
    items = (f"- `{name}`: {' '.join(text.split())}\n" for name, text in text_by_name.items())
    return f"**{title}:**\n\n{''.join(items)}"
