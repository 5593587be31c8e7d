"""The thread that owns a simulator, and turns the commands of many slots into masked calls."""

import contextlib
import copy
import inspect
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from agentenv_trl.core import deadline
from agentenv_trl.core.errors import SetupError, WorldError, logger
from agentenv_trl.core.failures import as_crash

if TYPE_CHECKING:
    import numpy as np

Mask: TypeAlias = "np.typing.NDArray[np.bool_]"

_MAX_MISSES = 3
"""A slot that has sat out this many steps in a row has stopped, and no step waits for it."""
_MAX_GATHERS = 20
"""A steady trickle of calls delays a step by at most this many times `gather_seconds`."""


class Simulator:
    """Steps all of its slots for the price of one. Its methods never run at the same time.

    `reset` and `step` get one value for each slot, which is `None` where `mask` is false, and must leave those slots
    exactly as they are. They return anything that a slot's id indexes. An exception in it goes to that slot alone.
    """

    thread_bound = True
    """Keep one thread from `__init__` to `close`, as a GPU or GL context needs. If not, an idle fleet has no thread."""

    def __init__(self, slots: int) -> None:
        self.slots = slots

    def reset(self, starts: list[Any], mask: Mask) -> Any:
        """Start the masked slots afresh. A slow reset can be a generator: other slots step at each `yield`."""
        raise NotImplementedError

    def step(self, actions: list[Any], mask: Mask) -> Any:
        raise NotImplementedError

    def close(self) -> None:
        """Free what the simulator took."""


class _Command(NamedTuple):
    value: Any
    future: "Future[Any]"
    leave_queue: Callable[[], None]
    """Starts its episode's deadline again."""


_Batch = dict[int, _Command]
_FINISHED = object()


class SimulatorThread:
    """Its public methods may be called from any thread, and none but `close` waits for the simulator."""

    def __init__(self, build: Callable[[int], Simulator], slots: int, gather_seconds: float) -> None:
        self.steps = 0
        self._build, self._slots, self._gather_seconds = build, slots, gather_seconds
        self._changed = threading.Condition()
        self._resets: _Batch = {}
        self._queues: dict[int, deque[_Command]] = {}
        self._misses: dict[int, int] = {}
        """The slots in use, and how many steps each has just sat out."""
        self._awaited: set[int] = set()
        """Those of them that the next step waits for."""
        self._in_reset: set[int] = set()
        """The slots whose reset is running."""
        self._latest: dict[int, Future[Any]] = {}
        """The future of each slot's last command."""
        self._first_call = self._last_call = 0.0
        self._closed = False
        self._thread: threading.Thread | None = None
        # Only the simulator's thread touches these two.
        self._simulator: Simulator | None = None
        self._slow_resets: dict[Iterator[Any], _Batch] = {}

    def reset(self, starts: Mapping[int, Any]) -> "list[Future[Any]]":
        with self._changed:
            self._start_thread()
            commands = {slot: self._command(slot, start) for slot, start in starts.items()}
            dropped = [command for slot in commands for command in self._drain(slot)]
            self._resets.update(commands)
            self._misses.update(dict.fromkeys(commands, 0))
            self._awaited.update(commands)
            self._changed.notify()
        _fail(dropped, WorldError("the slot was reset before this command ran", "slot_reset"))
        return [command.future for command in commands.values()]

    def step(self, slot: int, action: Any) -> "Future[Any]":
        with self._changed:
            self._start_thread()
            if slot not in self._misses:
                raise SetupError(f"Slot {slot} has not been reset. Reset it before its first step.")
            command = self._command(slot, action)
            self._last_call, first = time.monotonic(), not self._queues
            if first:
                self._first_call = self._last_call
            self._queues.setdefault(slot, deque()).append(command)
            self._misses[slot] = 0
            self._awaited.discard(slot)
            if first or not self._awaited:
                self._changed.notify()
        return command.future

    def _command(self, slot: int, value: Any) -> _Command:
        """Its wait in the queue is left out of its episode's deadline, unless it waits for that slot's own commands."""
        is_behind_its_own = slot in self._latest and not self._latest[slot].done()
        leave_queue = (lambda: None) if is_behind_its_own else deadline.pause(partial(self._give_up, slot))
        command = _Command(value, Future(), leave_queue)
        command.future.add_done_callback(lambda _: command.leave_queue())
        self._latest[slot] = command.future
        return command

    def _give_up(self, slot: int) -> None:
        with self._changed:
            dropped = self._drain(slot)
        message = f"slot {slot} waited a whole deadline for a call of the simulator that other slots are in"
        _fail(dropped, WorldError(message, "simulator_timeout"))

    def vacate(self, slot: int) -> None:
        with self._changed:
            dropped = self._drain(slot)
            self._misses.pop(slot, None)
            self._awaited.discard(slot)
            self._changed.notify()
        _fail(dropped, WorldError("the slot was released before this command ran", "slot_reset"))

    def close(self, timeout: float) -> None:
        with self._changed:
            self._closed, thread = True, self._thread
            dropped = [command for slot in list(self._misses) for command in self._drain(slot)]
            self._changed.notify()
        _fail(dropped, _closed())
        if thread is None:  # The fleet is idle, so any thread may close the simulator.
            self._shut_down()
        elif thread is not threading.current_thread():
            thread.join(timeout)

    def _drain(self, slot: int) -> list[_Command]:
        return [*([self._resets.pop(slot)] if slot in self._resets else []), *self._queues.pop(slot, ())]

    def _start_thread(self) -> None:
        if self._closed:
            raise SetupError("This Fleet is closed. Use it inside its `with` block, or make a new one.")
        if self._thread is None:
            thread = threading.Thread(target=self._drive, name="agentenv-fleet", daemon=True)
            thread.start()
            self._thread = thread

    # Everything below runs on the simulator's thread.

    def _drive(self) -> None:
        while (work := self._next_work()) is not None:
            resets, steps = work
            for command in (*resets.values(), *steps.values()):
                command.leave_queue()
            if steps:
                self._step(steps)
            if resets:
                self._slow_resets[self._resetting(resets)] = resets
            for resetting in list(self._slow_resets):
                if next(resetting, _FINISHED) is _FINISHED:
                    del self._slow_resets[resetting]

    def _step(self, batch: _Batch) -> None:
        self.steps += 1
        with _failing_together(batch):
            _hand_out(batch, self._call("step", batch))
        with self._changed:
            # Give these slots time to call again. Otherwise two halves of a batch would keep taking turns.
            self._first_call = self._last_call = time.monotonic()

    def _next_work(self) -> tuple[_Batch, _Batch] | None:
        """Wait for resets and steps to run, or give `None` when the thread is to end."""
        with self._changed:
            while not self._closed:
                resets = {slot: self._resets.pop(slot) for slot in list(self._resets) if slot not in self._in_reset}
                self._in_reset.update(resets)
                ready = [slot for slot in self._queues if slot not in self._in_reset]
                wait = self._time_to_gather() if ready else None
                steps = self._take_steps(ready) if wait == 0 else {}
                if resets or steps or self._slow_resets:
                    return resets, steps
                if not self._misses and not (self._simulator is not None and self._simulator.thread_bound):
                    self._thread = None
                    return None
                self._changed.wait(wait)
        self._shut_down()
        return None

    def _time_to_gather(self) -> float:
        if self._awaited <= self._in_reset:
            return 0
        due = min(self._last_call + self._gather_seconds, self._first_call + _MAX_GATHERS * self._gather_seconds)
        return max(0, due - time.monotonic())

    def _take_steps(self, ready: list[int]) -> _Batch:
        for slot in self._awaited - self._in_reset:
            self._misses[slot] += 1
            if self._misses[slot] >= _MAX_MISSES:
                self._awaited.discard(slot)
        steps = {slot: self._queues[slot].popleft() for slot in ready}
        for slot in ready:
            if not self._queues[slot]:
                del self._queues[slot]
                self._awaited.add(slot)
        return {slot: command for slot, command in steps.items() if command.future.set_running_or_notify_cancel()}

    def _call(self, method: str, batch: _Batch) -> Any:
        import numpy as np  # It is slow to load, and `import agentenv_trl` loads this module.

        if self._simulator is None:
            try:
                built = self._build(self._slots)
            except Exception as error:
                raise SetupError(f"Cannot build the fleet's simulator with {self._slots} slots: {error!r}") from error
            if not isinstance(built, Simulator):
                raise SetupError(f"A fleet's simulator must be a subclass of Simulator, not {type(built).__name__}.")
            self._simulator = built
        values: list[Any] = [None] * self._slots
        mask = np.zeros(self._slots, dtype=bool)
        for slot, command in batch.items():
            values[slot], mask[slot] = command.value, True
        return getattr(self._simulator, method)(values, mask)

    def _resetting(self, batch: _Batch) -> Iterator[Any]:
        """Reset these slots. This pauses wherever a slow reset yields, so that other slots can step."""
        with _failing_together(batch):
            results = self._call("reset", batch)
            if inspect.isgenerator(results):
                results = yield from results
            _hand_out(batch, [None] * self._slots if results is None else results)
        with self._changed:
            self._in_reset.difference_update(batch)

    def _shut_down(self) -> None:
        for batch in self._slow_resets.values():
            _fail(batch.values(), _closed())
        self._slow_resets.clear()
        simulator, self._simulator = self._simulator, None
        try:
            if simulator is not None:
                simulator.close()
        except Exception:
            logger.exception("Closing a fleet's simulator failed.")


def _closed() -> WorldError:
    return WorldError("the fleet was closed", "fleet_closed")


def _hand_out(batch: _Batch, results: Any) -> None:
    # A row of an array is a view, which the next step would change.
    shares = [(command.future, copy.deepcopy(results[slot])) for slot, command in batch.items()]
    for future, share in shares:
        with contextlib.suppress(InvalidStateError):
            future.set_exception(share) if isinstance(share, Exception) else future.set_result(share)


@contextlib.contextmanager
def _failing_together(batch: _Batch) -> Iterator[None]:
    """We cannot tell which rollout broke a shared call, so it is a crash for all in it, and never a mistake."""
    try:
        yield
    except (SetupError, WorldError) as error:
        _fail(batch.values(), error)
    except BaseException as error:
        _fail(batch.values(), as_crash(error))


def _fail(commands: Iterable[_Command], error: BaseException) -> None:
    for command in commands:
        with contextlib.suppress(InvalidStateError):  # Its caller has given up.
            command.future.set_exception(error)
