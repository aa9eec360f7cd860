"""A gather whose tiles few programs share, so that it costs little to find that the flag is down."""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import device_function, number, static
from flagpool._kernels.traversals import gather

collected = gather.collected


@device_function
def program(tensors: Tensors, scalars: tl.tuple, SPEC: tl.constexpr) -> None:
    tiles = number(scalars, static(SPEC.traversal.tiles), SPEC.wide)
    tile = tl.program_id(0).to(tiles.dtype)
    while tile < tiles:
        gather.compute_tile(tensors, tile, scalars, SPEC)
        tile += tl.num_programs(0)
