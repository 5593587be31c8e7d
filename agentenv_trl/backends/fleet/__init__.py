"""Fleets: many rollouts share one batched simulator, each in a slot of its own."""

import asyncio
import heapq
import math
import operator
import os
import threading
import uuid
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

from agentenv_trl.backends.fleet.simulator import Simulator, SimulatorThread
from agentenv_trl.core import runtime
from agentenv_trl.core.errors import SetupError, WorldError
from agentenv_trl.core.task import Task
from agentenv_trl.core.waiting import WaitingLine
from agentenv_trl.core.world import World

__all__ = ["Fleet", "FleetWorld", "Lease", "Simulator"]

_CLOSE_SECONDS = 10
_fleets: "weakref.WeakValueDictionary[str, Fleet]" = weakref.WeakValueDictionary()


class Fleet(AbstractContextManager["Fleet"]):
    """`slots` slots of one simulator, which is built as `simulator(slots)` on first use, once in each process.

    A step runs once every active slot has called, or when no call has come for `gather_seconds`.
    """

    def __init__(self, simulator: Callable[[int], Simulator], slots: int, *, gather_seconds: float = 0.005) -> None:
        if not callable(simulator):
            raise SetupError(f"A Fleet takes a Simulator class, or a function of `slots`, not {simulator!r}.")
        if type(slots) is not int or slots < 1:
            raise SetupError(f"A Fleet needs a whole number of slots, from 1; got {slots!r}.")
        if not 0 <= gather_seconds < math.inf:
            raise SetupError(f"`gather_seconds` must be finite and not negative; got {gather_seconds!r}.")
        self.simulator, self.slots, self.gather_seconds = simulator, slots, gather_seconds
        self._uid = uuid.uuid4().hex
        self._start_afresh()
        _fleets[self._uid] = self

    def _start_afresh(self) -> None:
        self._simulator_thread = SimulatorThread(self.simulator, self.slots, self.gather_seconds)
        self._lock = threading.RLock()
        self._free = list(range(self.slots))
        self._leases: dict[int, Lease] = {}
        self._line = WaitingLine(self._free.__len__)
        self._finalizer = weakref.finalize(self, self._simulator_thread.close, _CLOSE_SECONDS)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fleet._restore, (self._uid, self.simulator, self.slots, self.gather_seconds)

    @classmethod
    def _restore(cls, uid: str, simulator: Callable[[int], Simulator], slots: int, gather_seconds: float) -> "Fleet":
        """All copies of a fleet in one process are the same fleet, or their rollouts would not share a step."""
        fleet: Fleet | None = _fleets.get(uid)
        if fleet is None:
            fleet = cls(simulator, slots, gather_seconds=gather_seconds)
            fleet._uid, _fleets[uid] = uid, fleet
        return fleet

    @property
    def steps(self) -> int:
        """How many masked steps have run."""
        return self._simulator_thread.steps

    @property
    def free_slots(self) -> int:
        return len(self._free)

    def lease(self) -> "Lease":
        """Take a free slot, or raise if there is none. In lockstep, waiting for one would never end."""
        with self._lock:
            if not self._free:
                raise SetupError(
                    f"All {self.slots} slots of the fleet are in use. Give `Fleet(..., slots=)` one for each rollout "
                    "that this process plays at once: per_device_train_batch_size * steps_per_generation in training."
                )
            slot = heapq.heappop(self._free)
            lease = self._leases[slot] = Lease(self, slot)
            return lease

    async def lease_when_free(self) -> "Lease":
        """Take a slot for an episode that can wait, once the episodes that came before it have theirs."""
        notice = f"All {self.slots} slots of the fleet are in use, so episodes wait. More `slots` would be faster."
        with self._line.join() as ticket:
            while True:
                await self._line.wait_for_turn(ticket, lambda: notice)
                with self._lock:
                    if self._free:  # Another thread may have taken the slot.
                        return self.lease()

    def reset(self, slot: int, start: Any) -> "Future[Any]":
        """Drop the slot's queued commands and reset it. If it is leased, the holder's next step is a fault."""
        return self._reset({self._checked(slot): start})[0]

    def reset_all(self, starts: Sequence[Any]) -> "list[Future[Any]]":
        """Reset the whole fleet in one call of the simulator, with one start for each slot."""
        if len(starts) != self.slots:
            raise SetupError(f"Give one start for each of the {self.slots} slots, not {len(starts)}.")
        return self._reset(dict(enumerate(starts)))

    def step(self, slot: int, action: Any) -> "Future[Any]":
        """Queue an action for a slot that nobody has leased."""
        with self._lock:
            if (slot := self._checked(slot)) in self._leases:
                raise SetupError(f"Slot {slot} is leased. Step it through its lease.")
            return self._simulator_thread.step(slot, action)

    def close(self) -> None:
        """Close the simulator. This can be repeated, and also runs at exit."""
        self._finalizer()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _reset(self, starts: dict[int, Any]) -> "list[Future[Any]]":
        with self._lock:
            for slot in starts.keys() & self._leases.keys():
                self._leases[slot].was_reset = True
            return self._simulator_thread.reset(starts)

    def _checked(self, slot: Any) -> int:
        # NumPy would take -1 for the last slot, and True for the second.
        if isinstance(slot, bool) or not hasattr(slot, "__index__") or not 0 <= slot < self.slots:
            raise SetupError(f"There is no slot {slot!r}. Slots are whole numbers from 0 to {self.slots - 1}.")
        return operator.index(slot)


class Lease:
    """The right to use one slot. Once it is released, it cannot touch the slot's next game."""

    def __init__(self, fleet: Fleet, slot: int) -> None:
        self.fleet, self.slot = fleet, slot
        self.was_reset = False
        """Whether someone else has reset the slot in the middle of its game."""

    def reset(self, start: Any) -> "Future[Any]":
        with self.fleet._lock:
            self._check_held()
            self.was_reset = False
            return self.fleet._simulator_thread.reset({self.slot: start})[0]

    def step(self, action: Any) -> "Future[Any]":
        with self.fleet._lock:
            self._check_held()
            if self.was_reset:
                raise WorldError(f"slot {self.slot} was reset from outside, in the middle of its game", "slot_reset")
            return self.fleet._simulator_thread.step(self.slot, action)

    def release(self) -> None:
        fleet = self.fleet
        with fleet._lock:
            if fleet._leases.get(self.slot) is self:
                del fleet._leases[self.slot]
                fleet._simulator_thread.vacate(self.slot)
                heapq.heappush(fleet._free, self.slot)
                if fleet._line:
                    runtime.post(fleet._line.wake)

    def _check_held(self) -> None:
        if self.fleet._leases.get(self.slot) is not self:
            raise WorldError(f"the lease of slot {self.slot} has been released", "slot_released")


class FleetWorld(World):
    """A world that plays in one slot of `fleet`, which comes from `world_kwargs` or is a class attribute.

    The slot is held from `reset` until the episode is scored. `state` is the simulator's latest result for it.
    """

    fleet: Fleet | None = None
    state: Any = None
    _lease: Lease | None = None

    def __init__(self, fleet: Fleet | None = None) -> None:
        if fleet is not None:
            self.fleet = fleet

    @property
    def lease(self) -> Lease:
        if not isinstance(self.fleet, Fleet):
            raise SetupError(f'{type(self).__name__} needs world_kwargs={{"fleet": Fleet(simulator, slots)}}.')
        if self._lease and self._lease.fleet is self.fleet:
            return self._lease
        return self._hold_lease(self.fleet.lease())

    async def wait_for_slot(self) -> None:
        """If the episode can wait, take a slot when one is free. This runs before `reset`, so `lease` never waits."""
        fleet = self.fleet
        if self._context.can_wait and isinstance(fleet, Fleet) and not (self._lease and self._lease.fleet is fleet):
            self._release_lease()
            self._hold_lease(await fleet.lease_when_free())

    def _hold_lease(self, lease: Lease) -> Lease:
        self._release_lease()  # A world's `reset` may choose another fleet than its class's.
        self._lease = lease
        # The next batch may start while this episode's teardown still runs, so `close` would be too late.
        self._context.on_end.append(lease.release)
        return lease

    def _release_lease(self) -> None:
        if self._lease is not None:
            self._lease.release()

    async def reset(self, task: Task) -> None:
        """Hand the simulator the task as this slot's start. Override this to hand it something else."""
        await self.reset_slot(task)

    async def reset_slot(self, start: Any) -> Any:
        await self.wait_for_slot()
        self.state = await _result_of(self.lease.reset(start))
        return self.state

    async def step_slot(self, action: Any) -> Any:
        """Act in the fleet's next masked step, and return this slot's result."""
        self.state = await _result_of(self.lease.step(action))
        return self.state

    async def close(self) -> None:
        self._release_lease()


async def _result_of(command: "Future[Any]") -> Any:
    try:
        await runtime.waiter_for(command)
    except asyncio.CancelledError:
        command.cancel()  # If it is still in the queue, it never runs.
        raise
    return command.result()


def _restart_after_fork() -> None:
    for fleet in set(_fleets.values()):
        fleet._finalizer.detach()
        fleet._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_after_fork)
