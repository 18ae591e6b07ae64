"""Publish the files outside docs/ that pages link to, such as examples and the changelog.

Each becomes a page under `repository/`, and links to it are rewritten. A link to a missing file is
left unchanged, so that MkDocs reports it.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

OUTPUT_DIRECTORY = "repository"
LINK_PATH = re.compile(r"(?<=\]\()[\w./-]+(?=[)#])")
LANGUAGE_BY_SUFFIX = {".py": "python", ".sql": "sql", ".toml": "toml", ".yml": "yaml"}

source_path_by_uri: dict[str, Path] = {}


def get_page_uri(path: Path, docs_directory: Path) -> str:
    """Return the path of the repository file `path` in the site's sources."""
    if path.is_relative_to(docs_directory):
        return path.relative_to(docs_directory).as_posix()
    # MkDocs ignores names that start with a dot.
    parts = [part.lstrip(".") for part in path.relative_to(docs_directory.parent).parts]
    return "/".join([OUTPUT_DIRECTORY, *parts]).removesuffix(".md") + ".md"


def resolve_link(link: str, page_path: Path, docs_directory: Path) -> Path | None:
    """Return the repository file that `link` names, or None if there is none."""
    path = (page_path.parent / link).resolve()
    return path if path.is_file() and path.is_relative_to(docs_directory.parent) else None


def render_file(path: Path, repository: Path) -> str:
    text = path.read_text("utf-8")
    if path.suffix == ".md":
        return text
    language = LANGUAGE_BY_SUFFIX.get(path.suffix, "text")
    title = path.relative_to(repository).as_posix()
    return f"---\nsearch: {{exclude: true}}\n---\n# `{title}`\n\n`````{language}\n{text}`````\n"


def on_files(files: Files, config: MkDocsConfig) -> None:
    docs_directory = Path(config.docs_dir).resolve()
    source_path_by_uri.clear()
    for file in files.documentation_pages():
        source_path_by_uri[file.src_uri] = docs_directory / file.src_uri
    unscanned_paths = list(source_path_by_uri.values())
    while unscanned_paths:
        page_path = unscanned_paths.pop()
        for link in LINK_PATH.findall(page_path.read_text("utf-8")):
            path = resolve_link(link, page_path, docs_directory)
            if path is None or path.is_relative_to(docs_directory):
                continue
            if (uri := get_page_uri(path, docs_directory)) not in source_path_by_uri:
                source_path_by_uri[uri] = path
                content = render_file(path, docs_directory.parent)
                files.append(
                    File.generated(
                        config, uri, content=content, inclusion=InclusionLevel.NOT_IN_NAV
                    )
                )
                if path.suffix == ".md":
                    unscanned_paths.append(path)


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    docs_directory = Path(config.docs_dir).resolve()
    page_path = source_path_by_uri[page.file.src_uri]

    def rewrite_link(link: re.Match[str]) -> str:
        if (path := resolve_link(link[0], page_path, docs_directory)) is None:
            return link[0]
        page_directory = Path(page.file.src_uri).parent
        return Path(os.path.relpath(get_page_uri(path, docs_directory), page_directory)).as_posix()

    return LINK_PATH.sub(rewrite_link, markdown) if page_path.suffix == ".md" else markdown
