"""Decides what becomes of a call that is new: a plan of its own, a plan like that of other sizes, or stock's kernel."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from flagpool import _internals
from flagpool._ops import stock
from flagpool._ops.calls import ADDRESSABLE, Call, Declined
from flagpool._ops.contract import describe
from flagpool._ops.operators import Form
from flagpool._problem.problem import Problem
from flagpool._runtime.executable import Executable
from flagpool._runtime.hardware import hardware
from flagpool._runtime.history import History, Sizes, cells_of, has_recurred, kind_of, note_as_early
from flagpool._runtime.ledger import UNLISTED, Entry, Ledger
from flagpool._runtime.native import replay
from flagpool._runtime.native.layout import Recurrence
from flagpool._runtime.resizing import Pattern, Planned, resized, shared_part
from flagpool._schedule.plan import Plan
from flagpool._schedule.reuse import Planner

AS_FAST = "PyTorch's kernel is about as fast"
FLEETING = "its sizes keep changing, and it would not repay planning"

# What a new size of a known kind costs the host in Python, inside a program, where the CPU's caches are cold. Replay
# takes far less for a pool. The choice is the same with it and without, so that the bits are.
POOL_SECONDS, FILTER_SECONDS = 3e-4, 1e-3

_MOST_PATTERNS = 32  # of one kind
_MOST_RECOMPUTED = 16

_log = logging.getLogger("flagpool")


@dataclass
class Policy:
    ledger: Ledger = field(default_factory=Ledger)
    history: History = field(default_factory=History)
    planner: Planner = field(default_factory=Planner)
    trained_shapes: set[tuple[int, ...]] = field(default_factory=set)  # of weights that only look like filters
    saves_time_on: tuple[str, ...] = ("cuda",)  # elsewhere every call gets a plan of its own, so that tests reach it
    seconds_planning: float = 0.0  # for `compare`

    def leave_to_stock(self, weight_shape: tuple[int, ...]) -> None:
        if weight_shape not in self.trained_shapes:
            self.trained_shapes.add(weight_shape)
            self.ledger.clear(lambda call: call.weight is not None and call.weight.shape == weight_shape)

    def entry(self, call: Call, may_defer: bool) -> Entry:
        """Threads that meet the same new call each plan it, since Ctrl-C or a fork could strand a lock."""
        if found := self.ledger.entries.get(call):
            return found
        start = time.perf_counter()
        entry = self._new_entry(call, may_defer)
        if entry.call is call and not entry.resized_from and not replay.STATE.functions:
            note_as_early(call)
        self.seconds_planning += time.perf_counter() - start
        return entry

    def is_passing(self, call: Call, uses: int) -> bool:
        """Whether a size that has just come so many times is one of ever new ones."""
        entry = self.ledger.entries.get(call)
        is_fleeting = kind_of(call) in self.ledger.entries or self.history.sizes(call) == Sizes.FLEETING
        return is_fleeting and (entry is None or entry.uses <= uses)

    def would_plan(self, call: Call, uses: int) -> bool:
        """If it were one of ever new sizes, and came so many times. Offsets are saved only by a forward that is."""
        if call.operator.backward and call.operator.form == Form.OFFSETS:
            call = Call(call.operator._replace(backward=False), call.options, call.input)
        return uses >= Recurrence.STREAK or cells_of(call) > _most_cells(call)

    def _new_entry(self, call: Call, may_defer: bool) -> Entry:
        try:
            if call.input.device.type not in self.saves_time_on or _must_be_tailored(call):
                return self._planned(call, Sizes.FIXED)
            like = self.ledger.entries.get(shared_part(call, key := kind_of(call)))
            if like and (executable := resized(like.patterns, call)):
                like.runs += 1
                return self.ledger.add(Entry(call, executable, None, resized_from=like))
            kind = self.ledger.entries.get(key)
            if may_defer and _can_wait(call) and (kind := kind or self._fleeting(call)) and self._stays(call, kind):
                return kind
            entry = self._planned(call, self.history.sizes(call))
        except Declined as reason:
            return self.ledger.add(Entry(call, None, str(reason)))
        self.history.add(entry)
        return entry

    def _fleeting(self, call: Call) -> Entry | None:
        """An entry for the whole kind."""
        if self.history.sizes(call) != Sizes.FLEETING:
            return None
        reason, most_cells = (UNLISTED, ADDRESSABLE) if self._is_trained(call) else (FLEETING, _most_cells(call))
        return self.ledger.add(Entry(kind_of(call), None, reason, most_cells))

    def _stays(self, call: Call, kind: Entry) -> bool:
        """With stock. A checkpoint's forward and its recomputation must get the same bits, so they change together."""
        if cells_of(call) > kind.most_cells:
            return False
        if not has_recurred(call, kind):
            return True
        if call.operator.backward:
            return False
        if _internals.current_node() is not None:
            kind.recomputed = tuple(dict.fromkeys([call, *kind.recomputed]))[:_MOST_RECOMPUTED]
            return True
        return _internals.has_saved_tensor_hooks() and call not in kind.recomputed

    def _is_trained(self, call: Call) -> bool:
        return call.weight is not None and call.weight.shape in self.trained_shapes

    def _planned(self, call: Call, sizes: Sizes) -> Entry:
        if self._is_trained(call):
            return self.ledger.add(Entry(call, None, UNLISTED))
        is_tailored = sizes == Sizes.FIXED
        problem, results = describe(call._replace(has_any_size=not is_tailored))
        device, made = hardware(call.input.device).device, Plan()
        must_gain = call.weight is not None and call.input.device.type in self.saves_time_on
        if problem and must_gain and not stock.may_be_slower(call, problem, device):
            return self.ledger.add(Entry(call, None, AS_FAST))
        if problem:
            made = (self.planner.tailored if is_tailored else self.planner.reused)(problem, device)
        if problem and must_gain and not stock.is_clearly_slower(call, problem, made, device):
            return self.ledger.add(Entry(call, None, AS_FAST))
        like = None
        if problem and sizes == Sizes.FLEETING and not call.outs:
            like = self._add_a_pattern(call, self.planner.again(problem, device, made))
        _log.debug("planned %s%s: %s", call, "" if is_tailored else ", as one of many sizes", made)
        return self.ledger.add(Entry(call, Executable(made, results), None, is_tailored=is_tailored, resized_from=like))

    def _add_a_pattern(self, call: Call, alike: Callable[[Problem], Plan | None]) -> Entry | None:
        """For the sizes near this one that are not left to stock. Near a filter that gains, the others do too."""
        kind = self.ledger.entries.get(kind_key := kind_of(call))
        most_cells = kind.most_cells if kind and _can_wait(call) else 0

        def plan(call: Call) -> Planned | None:
            if cells_of(call) <= most_cells:
                return None
            problem, results = describe(call._replace(has_any_size=True))
            return (made, results) if problem and (made := alike(problem)) else None

        like = self.ledger.entries.get(key := shared_part(call, kind_key))
        if len(like.patterns if like else ()) < _MOST_PATTERNS and (pattern := Pattern.of(call, plan)):
            like = like or self.ledger.add(Entry(key, None, None))
            like.patterns += (pattern,)
            return like
        return None


def planning_seconds(call: Call) -> float:
    return FILTER_SECONDS if call.weight else POOL_SECONDS


def is_capturing(call: Call) -> bool:
    return call.input.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _must_be_tailored(call: Call) -> bool:
    """A graph is replayed many times. And in deterministic mode no bit may depend on the calls that came before."""
    return torch.are_deterministic_algorithms_enabled() or is_capturing(call)


def _most_cells(call: Call) -> int:
    """Of a call of this kind that does not repay its planning. What a plan saves is taken to grow with the cells."""
    try:
        problem = describe(call)[0]
    except Declined:
        problem = None
    saved = stock.seconds_saved(call, problem, hardware(call.input.device).device) if problem else 0
    return math.ceil(min(cells_of(call) * planning_seconds(call) / saved, ADDRESSABLE)) if saved > 0 else ADDRESSABLE


def _can_wait(call: Call) -> bool:
    has_offsets = call.operator.backward and call.operator.form == Form.OFFSETS
    return call.input.dtype.is_floating_point and not (call.outs or has_offsets or 0 in call.input.shape)
