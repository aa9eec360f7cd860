"""Watches a program's calls, and then times a few sizes of each kind."""

import contextlib
import copy
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from flagpool import _environment, _internals
from flagpool._autostart import is_set
from flagpool._compare.comparison import Comparison, Forecast, Row
from flagpool._compare.repeating import Times, bytes_moved, timed
from flagpool._compare.step import Sighting, Work, profiled
from flagpool._ops.calls import INVALID, Call
from flagpool._ops.operators import FAMILIES
from flagpool._runtime.binaries import BINARIES
from flagpool._runtime.history import cells_of, kind_of
from flagpool._runtime.native import replay
from flagpool._runtime.policy import FLEETING, planning_seconds
from flagpool._runtime.runner import RUNTIME
from flagpool._torch.state import STATE, Selection
from flagpool._torch.switch import Switch, enable

_PYTHON_SECONDS, _REPLAY_SECONDS = 75e-6, 1.5e-6  # that each takes the host to hand a new size back
_MOST_ROWS = 200  # that are timed
_MOST_SIZES = 8  # of one row. Each of the others is scaled from the nearest of these


def compare(step: Callable[[], object]) -> Comparison:
    """Calls `step` once with flagpool on, times its pools and filters both ways, and estimates what the step gains.

    The switch, the random state and the report are left as they were.
    """
    sightings: list[Sighting] = []
    recording, recorded = Recording(sightings), None
    with _report_kept(), _random_state_kept(), enable(keep_layout=STATE.selection.keep_layout):
        try:
            recording.start()
            if recording.why_untimed or _internals.is_profiling():
                step()
            else:
                recorded = profiled(step, sightings)
        finally:
            recording.stop()
    preparing, comparison = recording.seconds_compiling + recording.seconds_planning, recording.compared()
    if not recording.why_untimed:
        comparison.of_a_step(recorded, preparing)
    return comparison


class Recording:
    def __init__(self, sightings: list[Sighting] | None = None) -> None:
        """`sightings` gets every call, in order. A whole program would make too many."""
        self._sightings = sightings
        self.counts = Counter[tuple[Call, str | None]]()
        self.why_untimed = _environment.obstacle() or (None if torch.cuda.is_available() else "there is no GPU")
        self._weights: dict[Call, Tensor] = {}  # by kind
        self._outer, self._start = RUNTIME.observer, time.perf_counter()
        self._waited, self._planned = BINARIES.seconds_waited, RUNTIME.policy.seconds_planning

    @property
    def seconds_compiling(self) -> float:
        return BINARIES.seconds_waited - self._waited

    @property
    def seconds_planning(self) -> float:
        return RUNTIME.policy.seconds_planning - self._planned

    def start(self) -> None:
        if is_set("FLAGPOOL_DISABLE") or _internals.MISSING:
            return
        if self.why_untimed and (_environment.obstacle() or _environment.device_type() == "cuda"):
            # The kernels cannot run, but the overrides can still see the calls and hand them back.
            device_type = "cuda" if torch.cuda.is_available() else "cpu"
            Switch(Selection(frozenset(FAMILIES), False, device_type, refusal=self.why_untimed))
        elif _environment.device_type() == "cpu":
            self.why_untimed = "the kernels ran in Triton's interpreter"
        RUNTIME.observe(self._see)

    def stop(self) -> None:
        RUNTIME.observe(self._outer)

    def of_the_program(self) -> Comparison:
        self.stop()
        spent = time.perf_counter() - self._start, self.seconds_planning, self.seconds_compiling
        comparison = self.compared()
        if not self.why_untimed and self.counts:
            comparison.of_a_program(*spent)
        return comparison

    def compared(self) -> Comparison:
        groups: dict[tuple[Call, str | None], dict[Call, int]] = {}
        for (call, reason), count in sorted(self.counts.items(), key=lambda item: cells_of(item[0][0])):
            groups.setdefault((kind_of(call), reason), {})[call] = count
        rows = [Row(calls, reason) for (_, reason), calls in groups.items()]
        rows.sort(key=lambda row: -sum(count * cells_of(call) for call, count in row.calls.items()))
        if not self.why_untimed:
            passing = {call for (call, _), count in self.counts.items() if RUNTIME.policy.is_passing(call, count)}
            with _report_kept(), contextlib.suppress(KeyboardInterrupt):  # shows what it has
                for i, row in enumerate(chosen := rows[:_MOST_ROWS]):
                    print(f"\rflagpool is timing call {i + 1} of {len(chosen)}", end="", file=sys.stderr, flush=True)
                    with contextlib.suppress(RuntimeError):  # out of memory, or PyTorch has no such kernel
                        rows[i] = row if row.handed_back == INVALID else self._timed(row, passing)
            print(file=sys.stderr, end="\n" * bool(rows))
            rows.sort(key=lambda row: -row.total.stock if row.total else 0)
        return Comparison(rows, self.why_untimed)

    def _timed(self, row: Row, passing: set[Call]) -> Row:
        """`passing` are the calls whose sizes the next step will not repeat."""
        calls = list(row.calls)
        places = {round(i * (len(calls) - 1) / (_MOST_SIZES - 1)) for i in range(_MOST_SIZES)}
        weight = self._weights.get(kind_of(calls[0]))
        samples = {i: timed(calls[i], weight, is_ours=not row.handed_back) for i in places}
        has_replay = not replay.obstacle()
        planning = 0 if has_replay and weight is None else planning_seconds(calls[0])
        totals, forecasts = [], {}
        for i, (call, count) in enumerate(row.calls.items()):
            nearest = min(samples, key=lambda place: abs(place - i))
            sample = samples[nearest]
            times = sample.gpu.times((bytes_moved(call) + 1) / (bytes_moved(calls[nearest]) + 1))
            stock = Work(sample.stock_host, 0 if row.handed_back else times.stock)
            left = stock._replace(host=stock.host + (_REPLAY_SECONDS if has_replay else _PYTHON_SECONDS))
            kept = left if row.handed_back else Work(sample.our_host, times.ours)
            is_planned = row.handed_back in (None, FLEETING) and RUNTIME.policy.would_plan(call, count)
            anew = kept._replace(host=kept.host + planning / count) if is_planned else left
            totals.append(times.times(count))
            forecasts[call] = Forecast(stock, ahead=anew if call in passing else kept, if_sizes_change=anew)
        return row._replace(total=Times(*map(sum, zip(*totals, strict=True))), forecasts=forecasts)

    def _see(self, call: Call, handed_back: str | None, weight: Tensor | None) -> None:
        self.counts[seen := (call._replace(outs=()), handed_back)] += 1
        if self._sightings is not None:
            self._sightings.append(Sighting(time.perf_counter(), seen))
        if weight is not None:
            self._weights[kind_of(call)] = weight.detach()


@contextlib.contextmanager
def _report_kept() -> Iterator[None]:
    before = copy.deepcopy(RUNTIME.ledger.tallies())
    try:
        yield
    finally:
        RUNTIME.ledger.tallies().update(before)


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_available() else 0)))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        yield
