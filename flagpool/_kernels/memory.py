"""Loads and stores a thread's block in the widest vectors that the spec allows, and passes tiles between threads."""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import device_function, every, fetch, locate, masks, number, spread_over, static
from flagpool._kernels.ptx import fence, opaque, product


@device_function
def load(tensors: Tensors, origins: tl.tuple, limits: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """A tile for each of the block's cells from src, and another from the winners beside it if there are any."""
    STRIDES: tl.constexpr = SPEC.memory.strides
    vectors = _vectors(tensors.src, static(STRIDES.src), SPEC.reduction.identity, origins, limits, scalars, SPEC)
    winners = []
    if SPEC.winners.are_read:
        OUTSIDE: tl.constexpr = SPEC.winners.of_padding
        winners = _vectors(tensors.src_winners, static(STRIDES.src_winners), OUTSIDE, origins, limits, scalars, SPEC)
    if SPEC.memory.fences:
        fence(SPEC.ptx)
    return _cells(vectors, False, origins[0], SPEC), _cells(winners, True, origins[0], SPEC)


@device_function
def _vectors(
    tensor: tl.tensor,
    STRIDES: tl.constexpr,
    OUTSIDE: tl.constexpr,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    strides = fetch(scalars, STRIDES, SPEC.wide)
    corner = tensor + offset_of(origins, strides, STRIDES, SPEC.ptx)
    down, across = _steps(strides, static(SPEC.memory.loads))
    inside = masks(tl.full([SPEC.tile.height, 1], True, tl.int1), origins, limits, static(SPEC.memory.loads))
    stride, vectors = strides[len(strides) - 1], []
    for i in tl.static_range(len(inside)):
        pointer = corner + down[i // len(across)] + across[i % len(across)]
        vectors += [_load_vector(pointer, stride, inside[i], OUTSIDE, SPEC.memory.widths[i % len(across)])]
    return vectors


@device_function
def _cells(vectors: tl.tuple, WINNERS: tl.constexpr, index: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    cells = []
    for i in tl.static_range(len(vectors)):
        vector = as_index(vectors[i], index) if WINNERS else widened(vectors[i])
        if vector.dtype.is_int():
            vector = opaque(vector, SPEC.ptx)
        cells += _split(vector, vector.shape[2]) if len(vector.shape) > 2 else [vector]
    return cells


@device_function
def offset_of(positions: tl.tuple, strides: tl.tuple, REFS: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    total = 0
    for a in tl.static_range(len(positions)):
        if REFS.indices[a] < 0:
            total += positions[a] * strides[a]
        else:
            total += product(positions[a], strides[a], REFS.factors[a], PTX)
    return total


@device_function
def _steps(strides: tl.tuple, OFFSETS: tl.constexpr) -> tl.tuple:
    """The offsets of some points' rows, and those along a row, which tend to fit inside the instruction.

    Widening a stride once is cheaper than widening each offset. Add them to a pointer only where it is used: Triton 3.6
    fails to compile a list of pointers made from one another.
    """
    LAST: tl.constexpr = len(strides) - 1
    outer, across = [], []
    for a in tl.static_range(LAST):
        outer += [strides[a].to(tl.int64)]
    for i in tl.static_range(len(OFFSETS.offsets[LAST])):
        across += [strides[LAST].to(tl.int64) * OFFSETS.offsets[LAST][i]]
    return spread_over(strides[0] * 0, outer, OFFSETS), across


@device_function
def _load_vector(
    pointer: tl.tensor, stride: tl.tensor, mask: tl.tensor, OUTSIDE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    if WIDTH > 1:
        pointer, mask = pointer[:, :, None] + tl.arange(0, WIDTH) * stride, mask[:, :, None]
    if pointer.dtype.element_ty.is_int_signed() and pointer.dtype.element_ty.primitive_bitwidth < 32:
        # Triton packs a negative `other` into a word with its sign spread over the neighbours, which then read as -1.
        vector = tl.where(mask, widened(tl.load(pointer, mask=mask, other=0)), OUTSIDE)
    else:
        vector = tl.load(pointer, mask=mask, other=OUTSIDE)
    return vector


@device_function
def widened(cells: tl.tensor) -> tl.tensor:
    """In the type that they are summed or compared in."""
    if cells.dtype.primitive_bitwidth < 32:
        cells = cells.to(tl.float32 if cells.dtype.is_floating() else tl.int32)
    return cells


@device_function
def as_index(winners: tl.tensor, like: tl.tensor) -> tl.tensor:
    """In the type of the kernel's own indices. One that is too large for it must still name no cell."""
    if winners.dtype.primitive_bitwidth > like.dtype.primitive_bitwidth:
        winners = tl.where(winners >> 32 == 0, winners.to(tl.int32), -1)
    return winners.to(like.dtype)


@device_function
def _split(vector: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """[height, width, WIDTH] as WIDTH tiles. Registers are renamed; nothing moves."""
    if WIDTH == 2:
        even, odd = tl.split(vector)
        cells = [even, odd]
    else:
        even, odd = tl.split(tl.reshape(vector, [vector.shape[0], vector.shape[1], WIDTH // 2, 2]))
        evens, odds, cells = _split(even, WIDTH // 2), _split(odd, WIDTH // 2), []
        for i in tl.static_range(WIDTH // 2):
            cells += [evens[i], odds[i]]
    return cells


@device_function
def _joined(cells: tl.tuple) -> tl.tensor:
    """The inverse of `_split`."""
    if len(cells) == 2:
        vector = tl.join(cells[0], cells[1])
    else:
        vector = tl.join(_joined(every(cells, 0, 2)), _joined(every(cells, 1, 2)))
        vector = tl.reshape(vector, [vector.shape[0], vector.shape[1], len(cells)])
    return vector


@device_function
def from_later_rows(part: tl.tuple, shift: tl.tensor, FIELDS: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """The partial results of the threads `shift` rows further down the tile. The last rows get the very last one's."""
    row = tl.arange(0, SPEC.tile.height)
    own = row % SPEC.tile.blocks
    row += tl.minimum(own + shift.to(tl.int32), SPEC.tile.blocks - 1) - own
    source = row[:, None] * SPEC.tile.width + tl.arange(0, SPEC.tile.width)
    fields, moved = [], []
    for field in tl.static_range(FIELDS):
        fields += [_exchanged(every(part, field, FIELDS), source)]
    for i in tl.static_range(len(part)):
        moved += [fields[i % FIELDS][i // FIELDS]]
    return moved


@device_function
def _exchanged(tiles: tl.tuple, source: tl.tensor) -> tl.tuple:
    """Element i of each tile becomes its element `source[i]`, in one trip through shared memory.

    The gather is flat, because Triton would otherwise squeeze its axis into one warp. Four tiles lie side by side,
    so that a thread moves them as a vector, and two vectors of one thread never meet in a bank.
    """
    COUNT: tl.constexpr = len(tiles)
    HEIGHT: tl.constexpr = source.shape[0]
    WIDTH: tl.constexpr = source.shape[1]
    INNER: tl.constexpr = 1 if WIDTH > 1 else 4 if COUNT > 4 else COUNT
    OUTER: tl.constexpr = COUNT // INNER
    stacked = _joined(tiles) if COUNT > 1 else tiles[0]
    stacked = tl.permute(tl.reshape(stacked, [HEIGHT, WIDTH, OUTER, INNER]), (2, 0, 1, 3))
    index = tl.arange(0, OUTER)[:, None, None, None] * (HEIGHT * WIDTH) + source[None, :, :, None]
    index = index * INNER + tl.arange(0, INNER)
    flat = tl.gather(tl.reshape(stacked, [HEIGHT * WIDTH * COUNT]), tl.reshape(index, [HEIGHT * WIDTH * COUNT]), 0)
    stacked = tl.permute(tl.reshape(flat, [OUTER, HEIGHT, WIDTH, INNER]), (1, 2, 0, 3))
    if COUNT > 1:
        tiles = _split(tl.reshape(stacked, [HEIGHT, WIDTH, COUNT]), COUNT)
    else:
        tiles = [tl.reshape(stacked, [HEIGHT, WIDTH])]
    return tiles


@device_function
def store(
    tensor: tl.tensor,
    STRIDES: tl.constexpr,
    first: tl.tensor,
    depth: tl.tensor,
    results: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """Writes the results of the threads from `first` on, to dst or to the winners beside it.

    The first thread of a pack writes for all of it. `depth` is the position that a walk has reached.
    """
    WIDTH: tl.constexpr = SPEC.memory.store * SPEC.memory.pack
    STACKED: tl.constexpr = SPEC.tile.width == 1 or SPEC.tile.transposes
    ROWS: tl.constexpr = SPEC.tile.blocks * (SPEC.tile.planes if STACKED else 1)
    strides = fetch(scalars, STRIDES, SPEC.wide)
    threads = number(scalars, static(SPEC.tile.threads), SPEC.wide)
    for a in tl.static_range(len(strides)):
        if SPEC.axes[a].is_walked:
            tensor += depth * strides[a]
    if SPEC.tile.transposes:
        results = [tl.reshape(tl.trans(tile), [ROWS, 1]) for tile in results]
    row = tl.arange(0, ROWS // SPEC.memory.pack) * SPEC.memory.pack
    positions = locate(first, row, threads, scalars, STACKED, SPEC)
    offset = offset_of(positions, strides, STRIDES, SPEC.ptx)
    if SPEC.memory.pack > 1:
        offset = offset // WIDTH * WIDTH  # exact; it lets the compiler see that the vector is aligned
    down, across = _steps(strides, static(SPEC.memory.stores))
    live = first + row % SPEC.tile.blocks < threads
    if SPEC.sharing.axis >= 0:
        live &= row % SPEC.tile.blocks < whole_rows(scalars, SPEC)
    inside = masks(
        live[:, None], positions, fetch(scalars, static(SPEC.memory.sizes), SPEC.wide), static(SPEC.memory.stores)
    )
    for i in tl.static_range(len(inside)):
        pointer = tensor + offset + down[i // len(across)] + across[i % len(across)]
        if WIDTH == 1:
            tl.store(pointer, results[i], mask=inside[i])
        else:
            if SPEC.memory.pack > 1:
                vector = tl.reshape(results[i], [ROWS // WIDTH, 1, WIDTH])
            else:
                cells = []
                for j in tl.static_range(WIDTH):
                    cells += [results[i * WIDTH + j]]
                vector = _joined(cells)
            along = tl.arange(0, WIDTH) * (1 if SPEC.memory.pack > 1 else strides[len(strides) - 1])
            tl.store(pointer[:, :, None] + along, vector, mask=inside[i][:, :, None])


@device_function
def whole_rows(scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """The blocks of a program whose windows lie wholly inside it. The next program starts after them."""
    taps, unit, _ = fetch(scalars, static(SPEC.sharing.numbers), SPEC.wide)
    return SPEC.tile.blocks - (taps - 1) * unit
