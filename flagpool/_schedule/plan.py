"""Makes plans, which hold all that the runtime needs: kernels, their integers, and where their pointers point."""

import itertools
from typing import NamedTuple

from flagpool._lowering.lower import Kernel, Launch, lowered
from flagpool._lowering.schedule import PLAIN, Schedule
from flagpool._lowering.tiling import Tiling
from flagpool._problem.operands import DST, DST_ARGMAX, FLAG, I32, ROLES, SRC, SRC_ARGMAX, Operand
from flagpool._problem.problem import Axis, Problem, Strides
from flagpool._problem.windows import ceil_div, untouched
from flagpool._schedule.choose import choose
from flagpool._schedule.device import Device
from flagpool._schedule.search import Pick
from flagpool._schedule.single import Candidate, Pass
from flagpool._schedule.strategies import tiny
from flagpool._schedule.traversals.redo import ClearFlag, Redo
from flagpool._schedule.validate import validated
from flagpool._schedule.weights import with_weights_pass

SCRATCH = FLAG  # a plan's tensors are those of the call, by role, and then one block of bytes for all its buffers
_BUFFER_ALIGNMENT = 256

Pointers = tuple[tuple[int, int], ...]  # by role: one of the plan's tensors, and a number of bytes into it


class PlannedLaunch(NamedTuple):
    """One launch of a plan, with the tensors that it is given."""

    launch: Launch
    pointers: Pointers


class Plan(NamedTuple):
    """The launches that solve a problem, in order, and the scratch memory that they need."""

    passes: tuple[Pass, ...] = ()
    steps: tuple[PlannedLaunch, ...] = ()  # one for each pass
    scratch_bytes: int = 0
    seconds: float = 0.0  # estimated

    @property
    def kernels(self) -> list[Kernel]:
        """Return the kernel of each launch."""
        return [step.launch.kernel for step in self.steps]

    def __str__(self) -> str:
        return ", then ".join(map(str, self.passes)) or "nothing to do"


def plan(problem: Problem, device: Device) -> Plan:
    """Return the plan that the cost model expects to be fastest."""
    return plan_of(choose(problem, device), problem, device)


def plan_of(chosen: Candidate, problem: Problem, device: Device) -> Plan:
    """Return the plan for a chosen candidate."""
    return assembled(problem, chosen.passes, device)._replace(seconds=chosen.seconds)


def assembled(problem: Problem, passes: tuple[Pass, ...], device: Device) -> Plan:
    """Return the plan that runs these passes. Raise IllegalSchedule if one of them breaks a rule."""
    tilings = [validated(one_pass.problem, one_pass.schedule) for one_pass in passes]
    if any(tiling.checks_argmax for tiling in tilings):  # if a user's indices defeat the passes, one launch redoes all
        _, schedule = tiny.candidate(problem, device, Pick({}))
        clear, redo = _clear_flag_pass(problem), Pass("redo", problem, schedule._replace(traversal=Redo()))
        passes = (clear, *passes, redo)
        tilings = [Tiling(clear.problem, clear.schedule), *tilings, Tiling(problem, redo.schedule)]
    if tilings[-1].moves_weights:
        last = with_weights_pass(passes[-1], tilings[-1], device)
        passes = (*passes[:-1], *last)
        tilings[-1:] = [validated(one_pass.problem, one_pass.schedule) for one_pass in last]
    pointers, scratch_bytes = _pointers(tilings)
    launches = [lowered(tiling, launch_pdl=number > 0) for number, tiling in enumerate(tilings)]
    return Plan(passes, tuple(map(PlannedLaunch, launches, pointers)), scratch_bytes)


def _pointers(tilings: list[Tiling]) -> tuple[list[Pointers], int]:
    """Return where the pointers of each launch point, and the size of the scratch block.

    The block starts with the flag, and then the buffer that lasts, if there are such. Any other buffer is read before
    the next but one is written, so they take turns: one at the start of the rest of the block, the next at its end.
    """
    problems = [tiling.problem for tiling in tilings]
    sizes = [[_buffer_bytes(problem, role) for role in (DST, DST_ARGMAX)] for problem in problems]
    used = [sum(pair) for pair in sizes]
    lasting = [problem.nbytes(role) for problem in problems for role in (SRC, DST) if problem.operand(role).lasts]
    start = _BUFFER_ALIGNMENT if lasting or any(tiling.uses_flag for tiling in tilings) else 0
    start += sum(map(_rounded, lasting))
    end = start + max(map(sum, itertools.pairwise([*used, 0])), default=0)
    pointers, offsets, is_at_start = [], {FLAG: 0}, True
    for problem, (value_bytes, argmax_bytes) in zip(problems, sizes, strict=True):
        if value_bytes:
            offsets[DST] = start if is_at_start else end - value_bytes - argmax_bytes
            offsets[DST_ARGMAX], is_at_start = offsets[DST] + value_bytes, not is_at_start
        pointers.append(tuple([_pointer(role, problem.operands[role], offsets) for role in ROLES]))
        if value_bytes:
            offsets[problem.operand(SRC).stands_for or SRC] = offsets[DST]  # a copy of the weights takes their place
            offsets[SRC_ARGMAX] = offsets[DST_ARGMAX]
    return pointers, end


def _pointer(role: int, operand: Operand | None, offsets: dict[int, int]) -> tuple[int, int]:
    """Return the tensor that one pointer of a launch points into, and its offset in bytes."""
    if operand and operand.scratch:
        return SCRATCH, _BUFFER_ALIGNMENT if operand.lasts else offsets[role]
    return operand.stands_for if operand and operand.stands_for else role, 0


def _clear_flag_pass(problem: Problem) -> Pass:
    """Return the pass that clears the flag. It is the same for every problem, so that it is compiled once."""
    operands = tuple(Operand(I32, scratch=role == FLAG) if role in (SRC, DST, FLAG) else None for role in ROLES)
    schedule = Schedule((PLAIN,), rows=1, warps=1, traversal=ClearFlag())
    return Pass("clear_flag", Problem(problem.reduction, (Axis(untouched(1), Strides(dst=1)),), operands), schedule)


def _buffer_bytes(problem: Problem, role: int) -> int:
    """Return the size of the buffer that a pass writes for the next one in some role, or 0 if it writes none."""
    is_buffer = role in problem.written and problem.operand(role).scratch and not problem.operand(role).lasts
    return _rounded(problem.nbytes(role)) if is_buffer else 0


def _rounded(size: int) -> int:
    return ceil_div(size, _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT
