"""Give each caller that shares a failed load an exception object of its own.

Raising an exception prepends the raiser's frames to its traceback. One object raised by 400 callers
would show each of them the frames and local variables of all the others.
"""

import copy
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)


def snapshot_exception(error: E) -> E:
    """Return a copy of the caught `error` whose traceback omits the frame that caught it."""
    error_copy = copy_exception(error)
    if error_copy is not error and error.__traceback__ is not None:
        error_copy.__traceback__ = error.__traceback__.tb_next
    return error_copy


def copy_exception(error: E) -> E:
    """Return a shallow copy of `error`, or `error` itself if its class cannot be copied."""
    try:
        error_copy = _copy_state(error)
    except Exception:  # an extension type's constructor may raise anything
        return error
    for name in ("args", "__cause__", "__context__", "__suppress_context__", "__traceback__"):
        BaseException.__setattr__(error_copy, name, getattr(error, name))
    if isinstance(notes := vars(error_copy).get("__notes__"), list):
        vars(error_copy)["__notes__"] = list(notes)
    return error_copy


def _copy_state(error: E) -> E:
    """Copy `error` without calling its constructor, whose parameters may differ from `args`."""
    error_class = type(error)
    base: Any = next(base for base in error_class.__mro__ if base.__module__ == "builtins")
    is_group = isinstance(error, BaseExceptionGroup)
    arguments = (error.message, error.exceptions) if is_group else ()  # type: ignore[attr-defined]
    try:
        error_copy: E = base.__new__(error_class, *arguments)
    except TypeError:  # an extension type with state of its own
        return copy.copy(error)
    vars(error_copy).update(vars(error))
    for ancestor in error_class.__mro__:
        for member in list(vars(ancestor).values()):
            if type(member) is MemberDescriptorType:  # a slot, or a field such as `errno`
                with suppress(AttributeError):
                    _copy_member(member, error, error_copy)
    return error_copy


def _copy_member(member: MemberDescriptorType, source: object, target: object) -> None:
    value = member.__get__(source)
    # An unset field of a built-in exception reads as None, but setting it changes str().
    if value is not None or member.__objclass__.__module__ != "builtins":
        member.__set__(target, value)
