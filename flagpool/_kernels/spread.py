"""The backward of a global average, which writes dst as one long row."""

import triton.language as tl

from flagpool._kernels.indexing import bounds, device_function, fetch, kernel, locate, static
from flagpool._kernels.reductions.averages import means, sums


@kernel
def spread(
    src: tl.tensor,
    dst: tl.tensor,
    src_winners: tl.tensor,
    dst_winners: tl.tensor,
    flag: tl.tensor,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """An aligned vector reaches into two rows at most. So each of its cells equals either its first or its last."""
    tensors, total = (src, dst, src_winners, dst_winners, flag), fetch(scalars, static(SPEC.totals), SPEC.wide)[0]
    start = tl.program_id(0).to(total.dtype) * SPEC.program_blocks
    vector, along = tl.arange(0, SPEC.height) * SPEC.pack, tl.arange(0, SPEC.pack)[None, :]
    first, _ = _cell(tensors, start, vector, total, scalars, SPEC)
    last, place = _cell(tensors, start, vector + (SPEC.pack - 1), total, scalars, SPEC)
    cells, values = start + vector[:, None] + along, tl.where(SPEC.pack - 1 - along <= place, last, first)
    if start + SPEC.program_blocks <= total:  # a mask would rule out vectors
        tl.store(dst + cells, values)
    else:
        tl.store(dst + cells, values, mask=cells < total)


@device_function
def _cell(
    tensors: tl.tuple, start: tl.tensor, offset: tl.tensor, total: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """The value of a cell of dst, and its place in its row."""
    positions = locate(start, offset, total, scalars, True, SPEC)
    origins, limits = bounds(positions, start * 0, scalars, SPEC)
    value = means(sums(tensors, origins, limits, scalars, SPEC), positions, tensors[1], scalars, SPEC)[0]
    return value, positions[len(positions) - 1]
