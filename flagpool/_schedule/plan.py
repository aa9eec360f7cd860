"""A plan is all that the runtime needs: kernels, their integers, and where each of their pointers points."""

from typing import NamedTuple

from flagpool._lowering.lower import Launch, lowered
from flagpool._lowering.schedule import PLAIN, Schedule
from flagpool._lowering.tiling import Tiling
from flagpool._problem.operands import DST, DST_WINNERS, FLAG, ROLES, SRC, SRC_WINNERS
from flagpool._problem.problem import Axis, Problem, Strides
from flagpool._problem.reductions import ZERO
from flagpool._problem.windows import ceil_div, untouched
from flagpool._schedule.choose import choose
from flagpool._schedule.device import Device
from flagpool._schedule.search import Pick
from flagpool._schedule.single import Pass
from flagpool._schedule.strategies import tiny
from flagpool._schedule.validate import validate

SCRATCH = FLAG  # a plan's tensors are those of the call, by role, and then one block of bytes for all its buffers
_BUFFER_ALIGNMENT = 256


class Step(NamedTuple):
    launch: Launch
    pointers: tuple[tuple[int, int], ...]  # by role: one of the plan's tensors, and a number of bytes into it


class Plan(NamedTuple):
    passes: tuple[Pass, ...] = ()
    steps: tuple[Step, ...] = ()  # one for each pass
    scratch_bytes: int = 0

    def __str__(self) -> str:
        return ", then ".join(map(str, self.passes)) or "nothing to do"


def plan(problem: Problem, device: Device) -> Plan:
    return assembled(problem, choose(problem, device).passes, device)


def assembled(problem: Problem, passes: tuple[Pass, ...], device: Device) -> Plan:
    for each in passes:
        validate(each.problem, each.schedule)
    has_flag = any(Tiling(each.problem, each.schedule).fields > 2 for each in passes)
    if has_flag:  # hand-made indices can defeat the passes, and then the call is done again in one
        _, schedule = tiny.candidate(problem, device, Pick({}))
        passes = (_lowering_the_flag(problem), *passes, Pass("redo", problem, schedule._replace(kernel="redo")))

    # A buffer lives for two passes. So they take turns: one at the start of the block, the next at its end.
    sizes = [[_buffer_bytes(each.problem, role) for role in (DST, DST_WINNERS)] for each in passes]
    used = [sum(pair) for pair in sizes if any(pair)]
    start = _BUFFER_ALIGNMENT * has_flag
    end = start + max(map(sum, zip(used, [*used[1:], 0], strict=False)), default=0)
    steps, buffers, at_start = [], {FLAG: 0}, True
    for each, (values, winners) in zip(passes, sizes, strict=True):
        if values:
            buffers[DST] = start if at_start else end - values - winners
            buffers[DST_WINNERS], at_start = buffers[DST] + values, not at_start
        operands = zip(ROLES, each.problem.operands, strict=True)
        pointers = tuple((SCRATCH, buffers[role]) if it and it.scratch else (role, 0) for role, it in operands)
        steps.append(Step(lowered(each.problem, each.schedule), pointers))
        if values:
            buffers[SRC], buffers[SRC_WINNERS] = buffers[DST], buffers[DST_WINNERS]
    return Plan(passes, tuple(steps), end)


def _lowering_the_flag(problem: Problem) -> Pass:
    operands = tuple(operand if role == FLAG else None for role, operand in enumerate(problem.operands))
    schedule = Schedule((PLAIN,), rows=1, warps=1, kernel="fill")
    return Pass("fill", Problem(ZERO, (Axis(untouched(1), Strides(dst=1)),), operands), schedule)


def _buffer_bytes(problem: Problem, role: int) -> int:
    is_buffer = role in problem.written and problem.operand(role).scratch
    return ceil_div(problem.nbytes(role), _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT if is_buffer else 0
