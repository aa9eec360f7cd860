"""Loads and stores a thread's block in the widest vectors that the spec allows."""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import device_function, every, fetch, locate, masks, number, static
from flagpool._kernels.ptx import (
    fence,
    into_the_cache,
    lone_integer,
    opaque,
    product,
    unpacked,
    wide_product,
    widened_in_place,
)


@device_function
def load(tensors: Tensors, origins: tl.tuple, limits: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """A tile for each of the block's cells from src, and another from the winners beside it if there are any."""
    vectors = _vectors(tensors.src, False, origins, limits, scalars, SPEC)
    winners = _vectors(tensors.src_winners, True, origins, limits, scalars, SPEC) if SPEC.winners.are_read else ()
    if SPEC.memory.fences:
        fence(SPEC.ptx)
    return _cells(vectors, False, origins[0], SPEC), _cells(winners, True, origins[0], SPEC)


@device_function
def prefetch(tensors: Tensors, origins: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> None:
    """Has the cache fetch a block's own cells. Its neighbours ask for its halo."""
    _prefetch(tensors.src, static(SPEC.memory.strides.src), origins, scalars, SPEC)
    if SPEC.winners.are_read:
        _prefetch(tensors.src_winners, static(SPEC.memory.strides.src_winners), origins, scalars, SPEC)


@device_function
def _prefetch(
    tensor: tl.tensor, STRIDES: tl.constexpr, origins: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr
) -> None:
    strides = fetch(scalars, STRIDES, SPEC.wide)
    turn, cells = tl.arange(0, SPEC.tile.height)[:, None], []
    if SPEC.tile.width > 1:
        turn = tl.arange(0, SPEC.tile.width)[None, :] // 4
    for a in tl.static_range(len(origins)):
        cell = origins[a]
        if SPEC.axes[a].step > 1 and (a < len(origins) - 1 or SPEC.tile.width > 1):
            cell, turn = cell + turn % SPEC.axes[a].step, turn // SPEC.axes[a].step
        cells += [cell]
    into_the_cache(tensor + offset_of(cells, strides, STRIDES, SPEC), SPEC.ptx)


@device_function
def _vectors(
    tensor: tl.tensor,
    ARE_WINNERS: tl.constexpr,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    WIDTHS: tl.constexpr = SPEC.memory.widths
    STRIDES: tl.constexpr = SPEC.memory.strides.src_winners if ARE_WINNERS else SPEC.memory.strides.src
    OUTSIDE: tl.constexpr = SPEC.winners.of_padding if ARE_WINNERS else SPEC.reduction.identity
    strides = fetch(scalars, STRIDES, SPEC.wide)
    corner = tensor + offset_of(origins, strides, STRIDES, SPEC)
    steps = _steps(strides, STRIDES, static(SPEC.memory.loads), SPEC.ptx)
    inside = masks(tl.full([SPEC.tile.height, 1], True, tl.int1), origins, limits, static(SPEC.memory.loads))
    stride, vectors = strides[len(strides) - 1], []
    for i in tl.static_range(len(inside)):
        pointer = _moved(corner, steps[i])
        if ARE_WINNERS and SPEC.tile.width * WIDTHS[i % len(WIDTHS)] == 1:
            vectors += [lone_integer(pointer, inside[i], OUTSIDE, SPEC.ptx)]
        else:
            vectors += [_load_vector(pointer, stride, inside[i], OUTSIDE, WIDTHS[i % len(WIDTHS)])]
    return vectors


@device_function
def _cells(vectors: tl.tuple, WINNERS: tl.constexpr, index: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    cells = []
    if len(vectors) * SPEC.tile.width == 1 and SPEC.memory.pack > 1:
        vectors = [widened_in_place(each, SPEC.ptx) for each in vectors]
    for i in tl.static_range(len(vectors)):
        vector = as_index(unpacked(vectors[i], SPEC.ptx), index) if WINNERS else widened(vectors[i])
        if vector.dtype.is_int():
            vector = opaque(vector, SPEC.ptx)
        cells += split(vector, vector.shape[2]) if len(vector.shape) > 2 else [vector]
    return cells


@device_function
def offset_of(positions: tl.tuple, strides: tl.tuple, REFS: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """The axis of the planes comes last, so that a thread's planes share the sum of the others."""
    total = 0
    for a in tl.static_range(SPEC.tile.plane_axis + 1 - len(positions), SPEC.tile.plane_axis + 1):
        if REFS.indices[a] < 0:
            total += positions[a] * strides[a]
        else:
            total += product(positions[a], strides[a], REFS.factors[a], SPEC.ptx)
    return total


@device_function
def _steps(strides: tl.tuple, REFS: tl.constexpr, OFFSETS: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """For each of some points, how far it lies from their corner along each axis on which it does.

    Add them to a pointer only where it is used: Triton 3.6 fails to compile a list of pointers made from one another.
    """
    points = [[]]
    for a in tl.static_range(len(strides)):
        steps, grown = [], []
        for i in tl.static_range(len(OFFSETS.offsets[a])):
            if OFFSETS.offsets[a][i] == 0:
                steps += [[]]
            elif REFS.indices[a] < 0:
                steps += [[strides[a].to(tl.int64) * OFFSETS.offsets[a][i]]]
            else:
                steps += [[wide_product(strides[a], OFFSETS.offsets[a][i], REFS.factors[a], PTX)]]
        for i in tl.static_range(len(points)):
            grown += [points[i] + step for step in steps]
        points = grown
    return points


@device_function
def _moved(pointer: tl.tensor, steps: tl.tuple) -> tl.tensor:
    for i in tl.static_range(len(steps)):
        pointer += steps[i]
    return pointer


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
def split(vector: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """[height, width, WIDTH] as WIDTH tiles. Registers are renamed; nothing moves."""
    if WIDTH == 2:
        even, odd = tl.split(vector)
        cells = [even, odd]
    else:
        even, odd = tl.split(tl.reshape(vector, [vector.shape[0], vector.shape[1], WIDTH // 2, 2]))
        evens, odds, cells = split(even, WIDTH // 2), split(odd, WIDTH // 2), []
        for i in tl.static_range(WIDTH // 2):
            cells += [evens[i], odds[i]]
    return cells


@device_function
def joined(cells: tl.tuple) -> tl.tensor:
    """The inverse of `split`."""
    if len(cells) == 2:
        vector = tl.join(cells[0], cells[1])
    else:
        vector = tl.join(joined(every(cells, 0, 2)), joined(every(cells, 1, 2)))
        vector = tl.reshape(vector, [vector.shape[0], vector.shape[1], len(cells)])
    return vector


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
    offset = offset_of(positions, strides, STRIDES, SPEC)
    if SPEC.memory.pack > 1:
        offset = offset // WIDTH * WIDTH  # exact; it lets the compiler see that the vector is aligned
    steps = _steps(strides, STRIDES, static(SPEC.memory.stores), SPEC.ptx)
    live = first + row % SPEC.tile.blocks < threads
    if SPEC.sharing.axis >= 0:
        live &= row % SPEC.tile.blocks < whole_rows(scalars, SPEC)
    inside = masks(
        live[:, None], positions, fetch(scalars, static(SPEC.memory.sizes), SPEC.wide), static(SPEC.memory.stores)
    )
    for i in tl.static_range(len(inside)):
        pointer = _moved(tensor + offset, steps[i])
        if WIDTH == 1:
            tl.store(pointer, results[i], mask=inside[i])
        else:
            if SPEC.memory.pack > 1:
                vector = tl.reshape(results[i], [ROWS // WIDTH, 1, WIDTH])
            else:
                cells = []
                for j in tl.static_range(WIDTH):
                    cells += [results[i * WIDTH + j]]
                vector = joined(cells)
            along = tl.arange(0, WIDTH) * (1 if SPEC.memory.pack > 1 else strides[len(strides) - 1])
            tl.store(pointer[:, :, None] + along, vector, mask=inside[i][:, :, None])


@device_function
def whole_rows(scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """The blocks of a program whose windows lie wholly inside it. The next program starts after them."""
    return SPEC.tile.blocks - (SPEC.sharing.taps - 1) * number(scalars, static(SPEC.sharing.unit), SPEC.wide)
