"""Which classes a payload may name, and the cost of resolving them."""

import dataclasses
import enum
import gc
import importlib.util
import sys
import tracemalloc
import types
import zlib
from collections import Counter
from typing import Any, Literal, NamedTuple, TypedDict

import cloudpickle
import pydantic
import pytest

import keyrail
from harness import values
from keyrail.cache.serializers import SerializerFactory
from keyrail.serialization import type_graph


def create_serializer(declared_type=Any, **scope):
    return SerializerFactory(None, False).create_for_type(declared_type, 0, scope.copy)


def create_model(name, **fields):
    return pydantic.create_model(name, **{field: (hint, None) for field, hint in fields.items()})


def create_dataclass(name, **fields):
    return dataclasses.make_dataclass(name, [(*field, None) for field in fields.items()])


@pytest.fixture
def inspected_classes(monkeypatch):
    """The number of times that the annotations of each class are read."""
    counts, read_field_types = Counter(), type_graph._read_field_types

    def count_reads(cls):
        counts[cls] += 1
        return read_field_types(cls)

    monkeypatch.setattr(type_graph, "_read_field_types", count_reads)
    return counts


class Settings(pydantic.BaseModel):
    password: pydantic.SecretStr


class Customer(pydantic.BaseModel):
    name: str


def load_page() -> dict[str, Any]:
    return {"customer": Customer(name="Ann")}


def test_unrelated_classes_in_the_module_are_not_inspected(cache, second_cache, inspected_classes):
    writer, reader = (instance.cached(ttl=60)(load_page) for instance in (cache, second_cache))
    assert writer() == reader() == load_page()
    assert reader.stats().hits == 1
    assert inspected_classes.keys() == {dict, str, Any, Customer}


@pytest.mark.parametrize(("create_class", "length"), [(create_model, 60), (create_dataclass, 500)])
def test_a_chain_of_classes_is_described_in_bounded_memory(create_class, length):
    cls = int
    for index in range(length):
        cls = create_class(f"Link{index}", next=cls)
    tracemalloc.start()
    try:
        type_graph.TypeGraph().describe(cls)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10_000_000
    assert create_serializer(cls).dump(cls(), "key")[1] == cls()


@pytest.mark.parametrize("create_class", [create_model, create_dataclass])
def test_each_class_is_inspected_once(create_class, inspected_classes):
    cls, value = int, 1
    for index in range(60):
        cls = create_class(f"Link{index}", left=cls | None, right=cls | None)
        value = cls(left=value)
    serializer = create_serializer(cls)
    payload, _ = serializer.dump(value, "key")
    assert serializer.load(payload, "key") == value
    assert len(inspected_classes) > 60
    assert set(inspected_classes.values()) == {1}


def test_a_change_at_the_end_of_a_long_chain_changes_the_schema():
    def compute_schema(cls):
        for index in range(60):
            cls = create_dataclass(f"Link{index}", next=cls)
        return create_serializer(cls).schema

    assert compute_schema(int) == compute_schema(int) != compute_schema(str)


@pytest.mark.parametrize(
    "scope",
    [{"Tree": values.Tree}, {"Alias": values.Tree}, {"values": values}],
    ids=["by name", "by alias", "by module"],
)
def test_a_class_in_scope_and_the_classes_of_its_fields_are_resolved(scope):
    value = values.Tree(values.Color.RED, [])
    payload, _ = create_serializer().dump(value, "key")
    assert create_serializer(**scope).load(payload, "key") == value


def test_declared_classes_can_still_be_pickled_by_value():
    class Size(enum.Enum):
        SMALL = "small"

    class Row(NamedTuple):
        size: Size

    class Options(TypedDict):
        row: Row

    report = create_dataclass("Report", options=Options, mode=Literal["fast"])
    serializer = create_serializer(report)
    value = report({"row": Row(Size.SMALL)}, "fast")
    payload, _ = serializer.dump(value, "key")
    assert cloudpickle.loads(cloudpickle.dumps(value)) == value
    gc.collect()
    assert payload[4:].startswith(b' {"options"')
    assert serializer.load(payload, "key") == value


def test_an_undeclared_flag_whose_members_changed_is_not_resolved():
    old_flag_class, new_flag_class = (
        enum.Flag("Access", "READ WRITE"),
        enum.Flag("Access", "WRITE READ"),
    )
    payload, _ = create_serializer().dump(old_flag_class.READ, "key")
    assert create_serializer(Access=old_flag_class).load(payload, "key") is old_flag_class.READ
    with pytest.raises(keyrail.DecodeError, match="has changed"):
        create_serializer(Access=new_flag_class).load(payload, "key")


class ImportedProduct(values.Product):
    pass


def test_a_subclass_of_a_declared_class_is_resolved():
    value = [ImportedProduct("tea", 1.0)]
    writer, reader = (create_serializer(list[values.Product]) for _ in "12")
    assert reader.load(writer.dump(value, "key")[0], "key") == value


def test_payload_cannot_reference_loaded_class_outside_scope():
    payload, _ = create_serializer().dump(values.Product("tea", 1.0), "key")
    with pytest.raises(keyrail.DecodeError, match="unknown in this process"):
        create_serializer().load(payload, "key")


@pytest.mark.parametrize(
    "label",
    ["os:system:", "builtins:eval:", "subprocess:Popen:", "this:s:", "lazy:Item:", "eval", "type"],
)
def test_a_payload_cannot_import_a_module_or_call_a_function(label, monkeypatch):
    lazy_module = types.ModuleType("lazy")
    lazy_module.__getattr__ = lambda name: pytest.fail(f"the attribute {name} was computed")
    payload, _ = create_serializer().dump((1,), "key")
    body = payload[4:].replace(b"tuple", label.encode())
    serializer = create_serializer("Item | Popen | system", lazy=lazy_module, eval=eval)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lazy", lazy_module)
        with pytest.raises(keyrail.DecodeError):
            serializer.load(zlib.crc32(body).to_bytes(4) + body, "key")
    assert "this" not in sys.modules


def test_a_payload_cannot_execute_a_lazily_imported_module(tmp_path, monkeypatch):
    (path := tmp_path / "deferred.py").write_text("raise AssertionError('executed')")
    spec = importlib.util.spec_from_file_location("deferred", path)
    module = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(module)
    body = create_serializer().dump((1,), "key")[0][4:].replace(b"tuple", b"deferred:Item:")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "deferred", module)
        with pytest.raises(keyrail.DecodeError):
            create_serializer().load(zlib.crc32(body).to_bytes(4) + body, "key")


FORWARD_REFERENCE_SCRIPT = """
    import keyrail, pydantic

    cache = keyrail.Cache(timeout=30)

    class Author(pydantic.BaseModel):
        books: list["Book"]

    @cache.cached(ttl=60)
    def load_author(){annotation}:
        return Author(books=[Book(title="Emma")])

    class Book(pydantic.BaseModel):
        title: str

    {earlier_use}
    print(load_author().model_dump_json(), load_author.stats().loads)
"""


@pytest.mark.parametrize("annotation", [" -> Author", ""])
def test_model_with_forward_reference_is_cache_hit_before_and_after_first_use(
    run_script, annotation
):
    for earlier_use, load_count in [("Author(books=[])", 1), ("", 0)]:
        script = FORWARD_REFERENCE_SCRIPT.format(annotation=annotation, earlier_use=earlier_use)
        assert run_script(script) == f'{{"books":[{{"title":"Emma"}}]}} {load_count}'


MODELS = """
import dataclasses

@dataclasses.dataclass
class Line:
    count: int
"""

SCRIPT = """
    {future_import}
    import dataclasses, importlib, typing
    import attrs, keyrail, msgspec

    cache = keyrail.Cache(timeout=30)

    if typing.TYPE_CHECKING:
        import models
        from decimal import Decimal
        from models import Line

    importlib.import_module("models")

    def fetch_lines():
        from models import Line
        return [Line(1)]

    @dataclasses.dataclass
    class Order:
        lines: {q}list[Line]{q}
        total: {q}Decimal | None{q} = None

    @attrs.define
    class AttrsOrder:
        lines: {q}list[Line]{q}

    class StructOrder(msgspec.Struct):
        lines: {q}list[Line]{q}

    class Row(typing.NamedTuple):
        lines: {q}list[Line]{q}

    @cache.cached(ttl=60)
    def load_line() -> {q}Line{q}:
        return fetch_lines()[0]

    @cache.cached(ttl=60)
    def load_lines() -> list[{q}models.Line{q}] | None:
        return fetch_lines()

    @cache.cached(ttl=60)
    def load_order() -> Order:
        return Order(fetch_lines())

    @cache.cached(ttl=60)
    def load_records() -> tuple[AttrsOrder, StructOrder, Row]:
        return AttrsOrder(fetch_lines()), StructOrder(fetch_lines()), Row(fetch_lines())

    for load in (load_line, load_lines, load_order, load_records):
        assert load() == load() == load.__wrapped__()
        print(load.stats().loads, end="")
"""
ANNOTATION_STYLES = {
    "quoted": {"future_import": "", "q": '"'},
    "postponed": {"future_import": "from __future__ import annotations", "q": ""},
    "lazy": {"future_import": "", "q": ""},
}


@pytest.mark.parametrize(
    "style",
    [
        "quoted",
        "postponed",
        pytest.param(
            "lazy", marks=pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
        ),
    ],
)
def test_annotations_may_name_types_imported_for_type_checkers(run_script, tmp_path, style):
    (tmp_path / "models.py").write_text(MODELS)
    script = SCRIPT.format(**ANNOTATION_STYLES[style])
    assert [run_script(script), run_script(script)] == ["1111", "0000"]
