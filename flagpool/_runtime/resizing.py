"""Plans ever new sizes of a call by doing again just the arithmetic of an earlier plan. Replay can do that too."""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

from flagpool._ops.calls import Call
from flagpool._ops.layouts import Layout
from flagpool._problem.traced import Tape
from flagpool._runtime.executable import Executable
from flagpool._schedule.plan import Plan, Step

Planned = tuple[Plan, tuple[Layout, ...]]  # with its results

_log = logging.getLogger("flagpool")


class Pattern(NamedTuple):
    tape: Tape
    executable: Executable  # with the number of a register in place of each integer

    @staticmethod
    def of(call: Call, plan: Callable[[Call], Planned | None]) -> "Pattern | None":
        """`plan` is given the call with traced sizes."""
        with (tape := Tape()).writing(_numbers(call)) as traced:
            try:
                planned = plan(_with_numbers(call, iter(traced)))
            except TypeError:  # it has done something with a size that no tape can hold
                _log.debug("%s cannot be resized", call, exc_info=True)
                return None
            return planned and Pattern(tape, _mapped(tape.register, *planned))


def resized(patterns: tuple[Pattern, ...], call: Call) -> Executable | None:
    """By the first that holds, so that a size never changes its plan."""
    numbers = _numbers(call)
    for tape, executable in patterns:
        if registers := tape.play(numbers):
            return _mapped(registers.__getitem__, executable.plan, executable.results)
    return None


def shared_part(call: Call, kind: Call) -> Call:
    """What the calls that share patterns have in common: their kind, and all that is not on a tape."""
    others = (call.grad_output, call.winners, call.bias)
    gradient, winners, bias = [it and Layout((0,) * len(it.shape), (), it.dtype, it.device) for it in others]
    sizeless = {"input": kind.input, "grad_output": gradient, "winners": winners, "weight": kind.weight, "bias": bias}
    return call._replace(options=kind.options, has_any_size=True, **sizeless)  # type: ignore[arg-type]


def _numbers(call: Call) -> list[int]:
    """As `play` in `native/tapes.h`."""
    return [n for it in call.tensors.values() for n in (*it.shape, *it.strides, int(it.aligned))]


def _with_numbers(call: Call, numbers: Iterator[int]) -> Call:
    """Those of a filter's weights are pinned: its kernels are made for them."""

    def filled(layout: Layout, numbers: Iterator[int]) -> Layout:
        shape, strides = (tuple([next(numbers) for _ in layout.shape]) for _ in range(2))
        return Layout(shape, strides, layout.dtype, layout.device, bool(next(numbers)))

    tensors = {
        name: filled(it, map(int, numbers) if name == "weight" else numbers) for name, it in call.tensors.items()
    }
    return call._replace(**tensors)  # type: ignore[arg-type]


def _mapped(change: Callable[[int], int], plan: Plan, results: tuple[Layout, ...]) -> Executable:
    """With all its integers changed, and without its passes."""
    steps = []
    for launch, pointers in plan.steps:
        launch = launch._replace(scalars=tuple(map(change, launch.scalars)), programs=change(launch.programs))
        steps.append(Step(launch, tuple([(tensor, change(offset)) for tensor, offset in pointers])))
    shape, strides = tuple(map(change, results[0].shape)), tuple(map(change, results[0].strides))
    results = tuple([it._replace(shape=shape, strides=strides) for it in results])
    return Executable(Plan((), tuple(steps), change(plan.scratch_bytes)), results)
