"""Limit the concurrent loads of a region, with a bounded FIFO queue.

A caller needs one of `max_loads` slots to run a loader. If none is free it waits in the queue, and
a released slot passes directly to the first waiter.

A loader can call cached functions while it holds its slot. If such a nested call queued in a region
where its own callers hold slots, or in a region whose loaders call back into theirs, every slot
could end up waiting for another. Three mechanisms prevent that deadlock:

- Cycle detection. A context variable lists the slots of the enclosing loads, and each bulkhead
  records which bulkheads its loaders have called. A call from whose bulkhead one of the enclosing
  bulkheads is reachable is part of a cycle.
- Slot borrowing. Such a call may also run on the slot of its parent load. A parent lends its slot
  to one call at a time, so nested calls always make progress, and a loader that starts a thousand
  of them concurrently is still subject to the limit.
- Exemption. A blocking call inside an event loop never queues, because it blocks the tasks that
  hold the slots.

A cycle can form after some of its calls have started to wait, so nested waiters repeat the check
with exponential backoff.
"""

import threading
from collections import OrderedDict
from contextvars import ContextVar
from math import inf
from time import monotonic

from keyrail.cache.concurrency.synchronization import CrossThreadEvent, is_in_event_loop
from keyrail.cache.policy import CachePolicy
from keyrail.client import Runtime
from keyrail.errors import DeadlineExceeded, Outcome, Overloaded

_INITIAL_RECHECK_SECONDS = 0.02
_MAX_RECHECK_SECONDS = 1.0

_enclosing_slots: "ContextVar[tuple[LoadSlot, ...]]" = ContextVar("keyrail_loads", default=())
"""The slots of the loads that enclose the current code, outermost first."""


def make_wait_timeout_error(reason: str) -> DeadlineExceeded:
    """Return a timeout error with `reason` and a hint about deadlocks in thread pools."""
    hint = (
        "Loads may be slow, or a loader may be waiting for this call: a loader that submits cached "
        "calls to a thread pool must run each with contextvars.copy_context().run"
    )
    return DeadlineExceeded(f"{reason}. {hint}", outcome=Outcome.NOT_RUN)


class Bulkhead:
    """The slots and the queue of one region. `LoadSlot` modifies them under `lock`."""

    def __init__(self, policy: CachePolicy) -> None:
        self.policy = policy
        # Reentrant, because a finalizer may end a load while it is held.
        self.lock = threading.RLock()
        self.active_slots: set[LoadSlot] = set()
        self.queue: OrderedDict[LoadSlot, CrossThreadEvent] = OrderedDict()
        self.borrowers: dict[LoadSlot, OrderedDict[LoadSlot, None]] = {}
        """For each parent slot, its current borrower followed by the slots that wait to borrow."""
        self.callees: set[Bulkhead] = set()

    def can_reach(self, target_bulkheads: "set[Bulkhead]") -> bool:
        """Return whether `target_bulkheads` includes this bulkhead or one it calls transitively."""
        visited_bulkheads, unvisited_bulkheads = {self}, [self]
        while unvisited_bulkheads:
            new_callees = unvisited_bulkheads.pop().callees - visited_bulkheads
            visited_bulkheads |= new_callees
            unvisited_bulkheads += new_callees
        return not visited_bulkheads.isdisjoint(target_bulkheads)


class LoadSlot:
    """One caller's slot in a bulkhead. Always call `release`, even if `acquire` raised.

    The loader runs inside its `with` block, so that nested calls can find their parent slot.
    """

    __slots__ = (
        "_bulkhead",
        "_context_token",
        "_is_blocking",
        "_is_exempt",
        "_outer_slots",
        "_parent_slot",
        "_recheck_seconds",
        "_thread_id",
        "is_acquired",
    )

    def __init__(self, bulkhead: Bulkhead, is_blocking: bool) -> None:
        self._bulkhead = bulkhead
        self._is_blocking = is_blocking
        self._thread_id: int | None = threading.get_ident()
        self.is_acquired = False
        # A blocking call inside an event loop blocks the tasks that it would wait for.
        self._is_exempt = is_blocking and is_in_event_loop()
        self._parent_slot: LoadSlot | None = None
        self._outer_slots, self._recheck_seconds = _enclosing_slots.get(), _INITIAL_RECHECK_SECONDS
        if self._outer_slots:
            self._detect_cycle()

    def _detect_cycle(self) -> None:
        """Set `_parent_slot` if waiting in this bulkhead could block an enclosing load."""
        if self._outer_slots and not self._parent_slot:
            held_bulkheads = {slot._bulkhead for slot in self._outer_slots if slot.is_acquired}
            for bulkhead in held_bulkheads:
                bulkhead.callees.add(self._bulkhead)
            if self._bulkhead.can_reach(held_bulkheads):
                self._parent_slot = self._outer_slots[-1]

    def get_recheck_time(self) -> float:
        """Return the monotonic time at which a wait must pause to repeat cycle detection."""
        if self._parent_slot or not self._outer_slots:
            return inf
        self._recheck_seconds = min(2 * self._recheck_seconds, _MAX_RECHECK_SECONDS)
        return monotonic() + self._recheck_seconds

    def __enter__(self) -> None:
        self._context_token = _enclosing_slots.set((*_enclosing_slots.get(), self))

    def __exit__(self, *_: object) -> None:
        try:
            _enclosing_slots.reset(self._context_token)
        # An abandoned task is being garbage collected in another context.
        except ValueError:
            pass

    def detach(self) -> None:
        """Record that the load will run in its own thread or task, which no caller waits for."""
        if self._is_blocking:
            self._is_blocking, self._thread_id = False, None

    def may_wait_for(self, other_slot: "LoadSlot") -> bool:
        """Return False if the load that holds `other_slot` may be waiting for this caller."""
        blocks_other_thread = self._is_blocking and self._thread_id == other_slot._thread_id
        if blocks_other_thread or other_slot in self._outer_slots:
            return False
        self._detect_cycle()
        if not (self._is_exempt or self._parent_slot) or other_slot._is_exempt:
            return True
        if (
            self._parent_slot
            and self._parent_slot is other_slot._parent_slot
            and not self._is_exempt
        ):
            return True
        # If it acquires again, it must not queue behind its own waiters.
        if other_slot.is_acquired:
            other_slot._is_exempt = True
            # Read again, to confirm that it did not queue before it became exempt.
            return other_slot.is_acquired
        return False

    def try_acquire(self) -> bool:
        """Acquire a slot if one is free, and return whether this caller holds one."""
        bulkhead = self._bulkhead
        with bulkhead.lock:
            if not self.is_acquired and len(bulkhead.active_slots) < bulkhead.policy.max_loads:
                self.is_acquired = True
                bulkhead.active_slots.add(self)
            return self.is_acquired

    async def acquire(self, runtime: Runtime) -> None:
        """Wait for a slot. Raises Overloaded if the queue is full, or DeadlineExceeded."""
        deadline = monotonic() + self._bulkhead.policy.queue_timeout
        while waiter := self._acquire_or_enqueue(runtime):
            if await waiter.wait(min(deadline, self.get_recheck_time())):
                return
            if monotonic() >= deadline:
                raise make_wait_timeout_error(
                    f"queue_timeout ({self._bulkhead.policy.queue_timeout:g} s) elapsed while "
                    f"waiting for one of the max_loads ({self._bulkhead.policy.max_loads}) slots"
                )

    def _acquire_or_enqueue(self, runtime: Runtime) -> CrossThreadEvent | None:
        """Acquire or borrow a slot and return None, or else queue and return an event to wait for.

        A caller that is already in the queue keeps its position.
        """
        bulkhead = self._bulkhead
        self._detect_cycle()
        with bulkhead.lock:
            if self.try_acquire():
                return None
            can_borrow = self._parent_slot and self._parent_slot not in bulkhead.borrowers
            if self._is_exempt or can_borrow:
                self._enqueue_for_parent_slot()
                self.is_acquired = True
                bulkhead.queue.pop(self, None)
                return None
            if self not in bulkhead.queue and len(bulkhead.queue) >= bulkhead.policy.max_queue:
                raise Overloaded(
                    f"the number of queued loads exceeds max_queue ({bulkhead.policy.max_queue})"
                )
            self._enqueue_for_parent_slot()
            waiter = bulkhead.queue[self] = CrossThreadEvent(runtime)
            return waiter

    def release(self) -> None:
        """Release the slot or leave the queue, and admit the next waiter. This is idempotent."""
        bulkhead = self._bulkhead
        with bulkhead.lock:
            self.is_acquired = False
            bulkhead.queue.pop(self, None)
            bulkhead.active_slots.discard(self)
            if self._parent_slot:
                self._dequeue_from_parent_slot(self._parent_slot)
            # With this order, a second call completes a handoff that a signal handler interrupted.
            if bulkhead.queue and (successor := next(iter(bulkhead.queue))).try_acquire():
                if successor._parent_slot and successor in bulkhead.active_slots:
                    successor._dequeue_from_parent_slot(successor._parent_slot)
                successor._wake_and_dequeue()

    def _wake_and_dequeue(self) -> None:
        self._bulkhead.queue[self].wake()
        del self._bulkhead.queue[self]

    def _enqueue_for_parent_slot(self) -> None:
        if self._parent_slot and not self._is_exempt:
            self._bulkhead.borrowers.setdefault(self._parent_slot, OrderedDict())[self] = None

    def _dequeue_from_parent_slot(self, parent_slot: "LoadSlot") -> None:
        bulkhead = self._bulkhead
        if (borrowers := bulkhead.borrowers.get(parent_slot)) is None:
            return
        borrowers.pop(self, None)
        if not borrowers:
            del bulkhead.borrowers[parent_slot]
        elif (next_borrower := next(iter(borrowers))) in bulkhead.queue:
            next_borrower.is_acquired = True
            next_borrower._wake_and_dequeue()
