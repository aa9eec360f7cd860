"""For one cell that fills a row, as in the backward of a whole window: it writes dst as one long row."""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import bounds, device_function, locate, number, static


@device_function
def program(tensors: Tensors, scalars: tl.tuple, SPEC: tl.constexpr) -> None:
    """An aligned vector reaches into two rows at most. So each of its cells equals either its first or its last."""
    total = number(scalars, static(SPEC.tile.threads), SPEC.wide)
    start = tl.program_id(0).to(total.dtype) * SPEC.tile.blocks
    vector, along = tl.arange(0, SPEC.tile.height) * SPEC.memory.pack, tl.arange(0, SPEC.memory.pack)[None, :]
    first, _ = _cell(tensors, start, vector, total, scalars, SPEC)
    last, place = _cell(tensors, start, vector + (SPEC.memory.pack - 1), total, scalars, SPEC)
    cells, values = start + vector[:, None] + along, tl.where(SPEC.memory.pack - 1 - along <= place, last, first)
    if start + SPEC.tile.blocks <= total:  # a mask would rule out vectors
        tl.store(tensors.dst + cells, values)
    else:
        tl.store(tensors.dst + cells, values, mask=cells < total)


@device_function
def _cell(
    tensors: Tensors, start: tl.tensor, offset: tl.tensor, total: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """The value of a cell of dst, and its place in its row."""
    positions = locate(start, offset, total, scalars, True, SPEC)
    origins, limits = bounds(positions, start * 0, scalars, SPEC)
    values, _ = SPEC.code.project(
        SPEC.code.read(tensors, origins, limits, scalars, SPEC), tensors, positions, scalars, SPEC
    )
    return values[0], positions[len(positions) - 1]
