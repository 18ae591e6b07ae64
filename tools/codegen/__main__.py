"""Rewrite the generated files. With `--check`, fail if one is out of date."""

import importlib
import pkgutil
import sys
from pathlib import Path

import codegen

ROOT = Path(codegen.__file__).parents[2]


def main() -> None:
    texts_by_path: dict[str, str] = {}
    for module in pkgutil.iter_modules(codegen.__path__):
        if not module.name.startswith("_"):
            texts_by_path |= importlib.import_module(f"codegen.{module.name}").render_files()
    outdated_paths = [
        path
        for path, text in texts_by_path.items()
        if not (ROOT / path).exists() or (ROOT / path).read_text("utf-8") != text
    ]
    if outdated_paths and "--check" in sys.argv:
        sys.exit(f"out of date, run `make generate`: {', '.join(outdated_paths)}")
    for path in outdated_paths:
        (ROOT / path).write_text(texts_by_path[path], "utf-8")
    print(f"{len(texts_by_path)} generated files are current")


main()
