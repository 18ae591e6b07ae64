"""Adapters, which convert instances of a class to a tuple of arguments and back.

An instance of an application's class is represented by the value of its built-in base class and by
its attributes. It is restored without calling its `__new__`, `__init__`, `__setattr__` or
validators.
"""

from collections.abc import Callable
from datetime import tzinfo
from enum import Enum, Flag
from functools import lru_cache, partial
from itertools import filterfalse
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import msgspec

from keyrail.serialization.builtin_types import BUILTIN_CONVERSIONS, Conversion
from keyrail.serialization.inspection import is_pydantic_model, is_record
from keyrail.serialization.library_types import (
    find_library_conversion,
    is_library_class,
    requires_pickle,
)

PYDANTIC_SLOTS = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")

_OBJECT = Conversion(lambda value: (), object.__new__)
_new_object = object.__new__
_set_attribute = object.__setattr__


class ClassAdapter(msgspec.Struct, frozen=True, eq=False):
    cls: type
    """The class that payloads record."""
    get_arguments: Callable[[Any], tuple[Any, ...]]
    restore: Callable[..., Any]
    attribute_indexes: tuple[int, ...] = ()
    """The indexes of the arguments that map attribute names to values."""


@lru_cache(maxsize=1024)
def get_adapter(cls: Any) -> ClassAdapter | None:
    """Return the adapter for `cls`, or None if its instances cannot be serialized safely."""
    if cls in BUILTIN_CONVERSIONS and cls is not SimpleNamespace:
        return _bind_conversion(cls, BUILTIN_CONVERSIONS[cls])
    if library_conversion := find_library_conversion(cls):
        return _bind_conversion(*library_conversion)
    if issubclass(cls, Flag):
        return ClassAdapter(cls, lambda member: (member._value_,), cls)
    if issubclass(cls, Enum):
        return ClassAdapter(cls, lambda member: (member._name_,), cls.__members__.__getitem__)
    if issubclass(cls, msgspec.Struct):
        return _create_struct_adapter(cls)
    base = next((base for base in cls.__mro__ if base in BUILTIN_CONVERSIONS), object)
    if not _is_restorable(cls, base):
        return None
    slots = get_slots(cls, base)
    if base is object and is_pydantic_model(cls) and slots.keys() == set(PYDANTIC_SLOTS):
        return _create_model_adapter(cls, slots)
    if base is object and cls.__dictoffset__ and not slots:
        return _create_record_adapter(cls)
    return _create_subclass_adapter(cls, BUILTIN_CONVERSIONS.get(base, _OBJECT), slots)


def get_slots(cls: type, base: type = object) -> dict[str, MemberDescriptorType]:
    """Return the slots that `cls` has in addition to those of `base`."""
    return {
        name: descriptor
        for ancestor in reversed(cls.__mro__)
        if ancestor not in base.__mro__
        for name, descriptor in vars(ancestor).items()
        if type(descriptor) is MemberDescriptorType
    }


def _is_restorable(cls: type, base: type) -> bool:
    """Return whether the value of `base` and the attributes are the whole state of an instance."""
    ancestors = [ancestor for ancestor in cls.__mro__ if ancestor not in base.__mro__]
    if requires_pickle(cls) or any(map(_has_native_state, ancestors)):
        return False
    if is_record(cls) or is_library_class(cls) or base is tzinfo:
        return True
    # A class that customizes pickling has state that a copy of its attributes would get wrong.
    return base is not object and not any(
        vars(ancestor).keys() & {"__reduce__", "__reduce_ex__"} for ancestor in ancestors
    )


def _has_native_state(cls: Any) -> bool:
    """Return whether `cls` is an extension type that adds fields to its base."""
    is_python_class = vars(cls).keys() & {"__slots__", "__dict__", "__weakref__"}
    return not is_python_class and cls.__basicsize__ > cls.__base__.__basicsize__


def _bind_conversion(cls: type, conversion: Conversion) -> ClassAdapter:
    return ClassAdapter(cls, conversion.get_arguments, partial(conversion.create, cls))


def _create_record_adapter(cls: type) -> ClassAdapter:
    def restore_record(attributes: dict[str, Any]) -> Any:
        record: Any = _new_object(cls)
        _set_attribute(record, "__dict__", attributes)
        return record

    return ClassAdapter(cls, lambda record: (record.__dict__,), restore_record, (0,))


def _create_model_adapter(cls: type, slots: dict[str, MemberDescriptorType]) -> ClassAdapter:
    set_fields_set, set_extra, set_private = (slots[name].__set__ for name in PYDANTIC_SLOTS)

    def get_arguments(model: Any) -> tuple[Any, ...]:
        attributes, fields_set = model.__dict__, model.__pydantic_fields_set__
        # The differences are shorter than the set, and often empty.
        unset_names = [*filterfalse(fields_set.__contains__, attributes)] or None
        has_extra_names = len(fields_set) + len(unset_names or ()) > len(attributes)
        extra_names = sorted(fields_set.difference(attributes)) if has_extra_names else None
        extra_values, private_values = model.__pydantic_extra__, model.__pydantic_private__
        return attributes, unset_names, extra_names, extra_values, private_values

    def restore_model(
        attributes: Any, unset_names: Any, extra_names: Any, extra_values: Any, private_values: Any
    ) -> Any:
        model: Any = _new_object(cls)
        fields_set = {*attributes}
        if unset_names:
            fields_set.difference_update(unset_names)
        if extra_names:
            fields_set.update(extra_names)
        _set_attribute(model, "__dict__", attributes)
        set_fields_set(model, fields_set)
        set_extra(model, extra_values)
        set_private(model, private_values)
        return model

    return ClassAdapter(cls, get_arguments, restore_model, (0,))


def _create_struct_adapter(cls: type[msgspec.Struct]) -> ClassAdapter:
    def get_arguments(struct: Any) -> tuple[Any, ...]:
        return msgspec.structs.asdict(struct), getattr(struct, "__dict__", None)

    def restore_struct(fields: dict[str, Any], attributes: dict[str, Any] | None) -> Any:
        struct = cls(**fields)  # msgspec has no way to allocate a Struct without __post_init__
        if has_post_init:
            for name, value in fields.items():
                msgspec.structs.force_setattr(struct, name, value)
        if attributes:
            vars(struct).update(attributes)
        return struct

    has_post_init = hasattr(cls, "__post_init__")
    return ClassAdapter(cls, get_arguments, restore_struct, (1,))


def _create_subclass_adapter(
    cls: type, base: Conversion, slots: dict[str, MemberDescriptorType]
) -> ClassAdapter:
    if not (slots or cls.__dictoffset__):
        return _bind_conversion(cls, base)

    def get_arguments(value: Any) -> tuple[Any, ...]:
        attributes: Any = vars(value) if cls.__dictoffset__ else None
        if attributes is value:  # the idiom `self.__dict__ = self`
            attributes = True
        slot_values = {}
        for name, slot in slots.items():
            try:
                slot_values[name] = slot.__get__(value)
            except AttributeError:  # the slot is unset
                pass
        return attributes, slot_values, *base.get_arguments(value)

    def restore_instance(attributes: Any, slot_values: dict[str, Any], *arguments: object) -> Any:
        value = base.create(cls, *arguments)
        if attributes is True:
            _set_attribute(value, "__dict__", value)
        elif attributes:
            vars(value).update(attributes)
        for name, slot_value in slot_values.items():
            slots[name].__set__(value, slot_value)
        return value

    return ClassAdapter(cls, get_arguments, restore_instance, (0, 1))
