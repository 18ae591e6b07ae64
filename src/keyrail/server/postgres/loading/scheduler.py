"""Run long loads one step at a time, between the groups of other clients."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator

from keyrail.server.protocol.errors import CommandError


class CommandDeferred(BaseException):
    """Aborts a command, which must be run again when the load of `value_id` has finished."""

    def __init__(self, value_id: int) -> None:
        self.value_id = value_id


class LoadScheduler:
    """A load is an iterator whose every step reads at most one page. A value has at most one."""

    def __init__(self) -> None:
        self.loads: OrderedDict[int, Iterator[None]] = OrderedDict()
        """The unfinished loads, by value ID."""
        self.pin_counts: Counter[int] = Counter()
        """For each value ID, how many deferred commands need it to stay in memory."""
        self.is_command_restartable: Callable[[bool], bool] = lambda is_lookup: False
        """Returns whether the running command can be deferred. The engine sets it.

        Its argument is whether the command is looking a value up, and not already reading it.
        """
        self._damaged_value_ids: set[int] = set()

    def is_pinned(self, value_id: int | None) -> bool:
        return value_id in self.loads or value_id in self.pin_counts

    def start_load(self, value_id: int, steps: Iterator[None]) -> bool:
        """Schedule `steps`, unless `value_id` already has a load. Return whether it now has one."""
        if value_id not in self._damaged_value_ids:
            self.loads.setdefault(value_id, steps)
        return value_id in self.loads

    def defer_command(self, value_id: int, steps: Iterator[None], *, is_lookup: bool) -> None:
        """Schedule `steps` and raise CommandDeferred, or return if the command cannot restart."""
        if self.is_command_restartable(is_lookup) and self.start_load(value_id, steps):
            raise CommandDeferred(value_id)

    def run_step(self) -> None:
        """Advance one load, in round-robin order. Raise StoreFailure if the connection fails."""
        if not self.loads:
            return
        value_id, steps = next(iter(self.loads.items()))
        try:
            next(steps)
        except StopIteration:
            del self.loads[value_id]
        except CommandError:  # the restarted command loads synchronously, and reports the error
            del self.loads[value_id]
            self._damaged_value_ids.add(value_id)
        else:
            self.loads.move_to_end(value_id)
