"""Distinguish an exception raised by a signal handler, such as a job timeout, from other errors."""

from inspect import getargvalues
from traceback import walk_tb


def reraise_if_signalled(error: BaseException) -> None:
    """Raise `error` if it came from a signal handler.

    Call it in an `except` clause that would otherwise drop or replace `error`. A handler may raise
    any class, so it is recognized by its arguments: one of them is the frame that it interrupted.
    """
    for frame, _ in walk_tb(error.__traceback__):
        names, varargs_name, _, values = getargvalues(frame)
        varargs = values.get(varargs_name or "")
        arguments = [*map(values.get, names), *(varargs if type(varargs) is tuple else ())]
        if frame.f_back and any(argument is frame.f_back for argument in arguments):
            raise error
