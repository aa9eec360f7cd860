"""What `compare` prints: a row for each kind of call, and what follows for the whole step."""

import math
from typing import NamedTuple

from flagpool._compare.repeating import Times
from flagpool._compare.step import Sighting, Step, Work, filled, seconds
from flagpool._ops.calls import Call
from flagpool._ops.layouts import layout_name
from flagpool._ops.operators import Options
from flagpool._report import table

_HEADING = "operator", "shape", "layout", "dtype", "arguments", "count", "PyTorch µs", "flagpool µs", "x floor"
_NOISE = 0.005  # of a step


class Forecast(NamedTuple):
    """What a call takes each time that it comes. The kernels of one that is handed back are in the profile instead."""

    stock: Work
    ahead: Work  # with flagpool, in each later step
    if_sizes_change: Work


class Row(NamedTuple):
    """Calls that differ only in size."""

    calls: dict[Call, int]  # how often each came
    handed_back: str | None
    total: Times | None = None
    forecasts: dict[Call, Forecast] | None = None  # once they have been timed


class Comparison:
    """Prints as a table. `speed_up` is the estimate of its last line, or None if there is none."""

    def __init__(self, rows: list[Row], why_untimed: str | None) -> None:
        self.speed_up: float | None = None
        self._rows, self._lines = rows, [f"Nothing was timed: {why_untimed}."] if why_untimed else []
        totals = [row.total for row in rows if row.total]
        self._stock, self._saved = sum(it.stock for it in totals), sum(it.stock - it.ours for it in totals)
        if not why_untimed and len(totals) < len(rows):
            self._lines.append(f"What follows leaves out {len(rows) - len(totals)} rows that were not timed.")

    def __repr__(self) -> str:
        if not self._rows:
            return "flagpool saw no pooling calls"
        cells = table([(*_HEADING, "handed back"), *map(_cells, self._rows)], numbers=range(5, 9))
        return "\n".join([cells, *self._lines])

    def of_a_step(self, recorded: Step | None, preparing: float) -> None:
        """With no profile, the step is taken to hold nothing but these calls."""
        timed = {(call, row.handed_back): it for row in self._rows for call, it in (row.forecasts or {}).items()}
        step = recorded or [each for row in self._rows for each in _alone(row)]
        theirs = filled(step, {seen: it.stock for seen, it in timed.items()})
        ahead = filled(step, {seen: it.ahead for seen, it in timed.items()})
        changing = seconds(filled(step, {seen: it.if_sizes_change for seen, it in timed.items()}))
        stock, ours = seconds(theirs), seconds(ahead)
        if not stock:
            return
        gpu, host = sum(work.gpu for work in theirs), sum(work.host for work in theirs)
        saved, added = gpu - sum(work.gpu for work in ahead), sum(work.host for work in ahead) - host
        self.speed_up, gain = stock / ours, stock - ours
        whole = f"On PyTorch the step takes the GPU {_ms(gpu)} and the host {_ms(host)}."
        self._lines += [whole if recorded else "The profiler saw no GPU, so the step is taken to be just these calls."]
        self._lines += [self._share(stock, saved, added)]
        if abs(changing - ours) > _NOISE * stock:
            self._lines.append(f"With new sizes at each step, it would be {_changed(stock, changing)}.")
        repaid = f"in {math.ceil(preparing / gain):,} steps" if gain > _NOISE * stock else None
        verdict = f"The step will be {_changed(stock, ours)}, and the {preparing:.1f} s of compiling"
        self._lines.append(f"{verdict} {f'are repaid {repaid}' if repaid else 'are never repaid'}.")

    def of_a_program(self, elapsed: float, planning: float, compiling: float) -> None:
        stock = max(elapsed + self._saved - planning - compiling, self._stock)
        ours = stock - self._saved + planning
        self.speed_up = stock / ours
        self._lines.append(self._share(stock, self._saved, planning))
        self._lines.append(f"The program is {_changed(stock, ours)}, apart from {compiling:.1f} s of compiling.")

    def _share(self, whole: float, saved: float, host: float) -> str:
        share = f"Pools and filters take {_ms(self._stock)}, {self._stock / whole:.0%} of the time."
        change = f"{'costs' if host >= 0 else 'saves'} the host {_ms(abs(host))}"
        return f"{share} flagpool saves the GPU {_ms(saved)}, and {change}."


def _alone(row: Row) -> Step:
    sightings = [Sighting(0, (call, row.handed_back)) for call, count in row.calls.items() for _ in range(count)]
    return [*sightings, Work(gpu=row.total.stock if row.total and row.handed_back else 0)]


def _ms(time: float) -> str:
    return f"{time * 1e3:,.2f} ms"


def _changed(stock: float, ours: float) -> str:
    if abs(stock - ours) <= _NOISE * stock:
        return "about as fast"
    return f"{stock / ours:.2f}x as fast ({_ms(abs(stock - ours))} {'faster' if ours < stock else 'slower'})"


def _cells(row: Row) -> tuple[str, ...]:
    call, count = next(iter(row.calls)), sum(row.calls.values())
    operator, options = call.operator, call.forward_options
    values = {name: getattr(options, name) for name in operator.family.options}
    given = [call.weight.shape] if call.weight else []
    given += [value for name, value in values.items() if value != Options._field_defaults[name]]
    arguments = ", ".join("x".join(map(str, each)) if isinstance(each, tuple) else str(each) for each in given)
    times = ("", "", "")
    if row.total:
        stock, ours, floor = row.total.times(1e6 / count)
        times = (f"{stock:.1f}", f"{ours:.1f}", f"{ours / floor:.2f}")
    sides = zip(*[each.input.shape for each in row.calls], strict=True)
    shape = "x".join(str(min(sizes)) if len(set(sizes)) == 1 else f"({min(sizes)}-{max(sizes)})" for sizes in sides)
    layouts = sorted({layout_name(each.input) for each in row.calls})
    described = shape, layouts[0] if len(layouts) == 1 else "various", str(call.input.dtype).removeprefix("torch.")
    return operator.name, *described, arguments, str(count), *times, row.handed_back or ""
