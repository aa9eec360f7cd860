"""What a kernel is told about the weights of a filter."""

import itertools

from flagpool._kernels.spec import FilterSpec, Offsets, TapsSpec
from flagpool._lowering.scalars import COMPILED_IN, INT32_LIMIT, PASSED, ScalarArgs
from flagpool._lowering.tiling import Tiling
from flagpool._problem.operands import BIAS


def filter_spec(t: Tiling, scalars: ScalarArgs, checked: tuple[bool, ...]) -> FilterSpec:
    """`checked` are the axes along which a cell can lie outside the source."""
    reduction, axes, may_lack = t.problem.reduction, [], []
    for a, (axis, f, taps) in enumerate(zip(t.problem.axes, t.footprints, t.taps, strict=True)):
        w, are_found = axis.windows, bool(f.taps) and not f.step
        last_iteration = w.side - (t.iterations[a] - 1) * taps
        lacks = [are_found or tap >= last_iteration for tap in range(taps)]
        side = (w.side, PASSED) if any(lacks) else (INT32_LIMIT - 1, COMPILED_IN)
        first = axis.first_weight, PASSED if taps else COMPILED_IN
        axes.append(TapsSpec(taps, are_found, w.dilation, scalars.refs([side, first])))
        may_lack += [lacks] * (taps > 0)
    flat = itertools.chain(*may_lack) if reduction.is_separable else map(any, itertools.product(*may_lack))
    skips_cells = reduction.skips_padding and any(checked)
    # A load lies inside the source or outside it, so its cells share one of a thread's few predicates.
    loads = [[at for at, width in zip(f.loads, f.widths, strict=True) for _ in range(width)] for f in t.footprints]
    cells = Offsets(tuple(map(tuple, loads)), checked) if skips_cells else Offsets()
    return FilterSpec(tuple(axes), tuple(flat), skips_cells, cells, t.problem.operands[BIAS] is not None)
