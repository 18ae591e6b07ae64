"""Checks that the generated API reference omits no public name. `make lint` keeps it current."""

import importlib
import inspect
import pydoc
import re
from pathlib import Path

import pytest

import keyrail
from codegen.api.docstrings import convert_docstring
from codegen.api.entries import render_entry
from keyrail.client.connect import ClientOptions
from keyrail.client.registry import GROUPS

ROOT = Path(__file__).parents[1]
API_TEXT = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/reference/api/*.md"))
ENTRIES = set(re.findall(r"^#+ `(.+)`$", API_TEXT, re.MULTILINE))
SOURCES = {path: path.read_text("utf-8") for path in ROOT.glob("src/keyrail/**/*.py")}
INTERNAL_MODULES = {
    "keyrail.adapter.verbs",
    "keyrail.cache.key_value",
    "keyrail.catalog",
    "keyrail.client",
    "keyrail.transport",
}
"""Modules whose `__all__` is an interface between keyrail's own layers."""


def get_module_name(path):
    return ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")


def list_public_attributes(instance):
    """Return the usable attributes. A name from redis-py may exist only to raise a hint."""
    names = (name for name in dir(instance) if not name.startswith("_"))
    return [name for name in names if hasattr(instance, name)]


def test_every_exported_name_has_an_entry():
    modules = {get_module_name(path) for path, text in SOURCES.items() if "\n__all__ = " in text}
    assert {"keyrail", "keyrail.extensions"} < modules
    missing_names = [
        f"{module.__name__}.{name}"
        for module in map(importlib.import_module, modules - INTERNAL_MODULES)
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
        and not {f"{module.__name__}.{name}", f"keyrail.{name}"} & ENTRIES
    ]
    assert missing_names == []


def test_every_exception_has_an_entry():
    classes = re.findall(r"^class (\w+)(\(.*\)):", "".join(SOURCES.values()), re.MULTILINE)
    error_names = {"Error", *(name for name in keyrail.__all__ if name.endswith("Error"))}
    subclass_names = {
        name
        for name, bases in classes
        if error_names & set(re.findall(r"\w+", bases)) and not name.startswith("_")
    }
    assert {"LockBusy", "NoSuchPath"} < subclass_names
    assert subclass_names - {entry.rpartition(".")[2] for entry in ENTRIES} == set()


@pytest.mark.parametrize("connect_client", [keyrail.connect, keyrail.connect_async])
def test_every_method_of_a_client_has_an_entry(connect_client):
    db = connect_client("memory://")
    missing_names = [
        name
        for name in list_public_attributes(db)
        if not {f"db.{name}", f"{type(db).__name__}.{name}"} & ENTRIES
    ]
    missing_names += [
        f"{group}.{name}"
        for group in GROUPS
        for name in list_public_attributes(getattr(db, group))
        if f"db.{group}.{name}" not in ENTRIES
    ]
    assert missing_names == []


def test_public_name_without_a_docstring_is_rejected():
    with pytest.raises(ValueError, match=r"Client\.get is public, and has no docstring"):
        list(render_entry(3, "Client.get", "def get(key)", None))


def test_docstring_sections_become_markdown():
    docstring = (
        "Add.\n\nArgs:\n    *keys: One\n        or more: any.\n\nA note.\n\nReturns:\n    A sum."
    )
    assert convert_docstring(docstring) == (
        "Add.\n\n**Parameters:**\n\n- `*keys`: One or more: any.\n\nA note.\n\n**Returns:** A sum."
    )


def test_help_of_connect_shows_and_explains_each_option():
    help_text = pydoc.render_doc(keyrail.connect, renderer=pydoc.plaintext)
    assert (
        ClientOptions.__annotations__.keys() < inspect.signature(keyrail.connect).parameters.keys()
    )
    for option in ClientOptions.__annotations__:
        assert re.search(rf"^ +{option}: [A-Z\"]", help_text, re.MULTILINE)
