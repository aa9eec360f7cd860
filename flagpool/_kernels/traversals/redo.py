"""A gather, if a pass has raised the flag. Few programs share the work, so that finding it down costs little."""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import device_function, number, static
from flagpool._kernels.traversals import gather

collected = gather.collected


@device_function
def program(tensors: Tensors, scalars: tl.tuple, SPEC: tl.constexpr) -> None:
    if tl.load(tensors.flag) != 0:
        tiles = number(scalars, static(SPEC.traversal.tiles), SPEC.wide)
        tile = tl.program_id(0).to(tiles.dtype)
        while tile < tiles:
            gather.compute_tile(tensors, tile, scalars, SPEC)
            tile += tl.num_programs(0)
