"""Loads and stores a thread's block, in the widest vectors that the tile allows."""

import triton.language as tl

from flagpool._kernels.indexing import device_function, dot, fetch, locate, masks, spread_over, static


@device_function
def load(
    tensor: tl.tensor, strides: tl.tuple, origins: tl.tuple, limits: tl.tuple, OUTSIDE: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    """A tile for each of `SPEC.cells`. Half precision is widened at once, and indices are narrowed."""
    corner = tensor + dot(origins, strides)
    down, across = _steps(strides, static(SPEC.loads))
    inside = masks(tl.full([SPEC.height, 1], True, tl.int1), origins, limits, static(SPEC.loads))
    stride, cells = strides[len(strides) - 1], []
    for i in tl.static_range(len(inside)):
        pointer = corner + down[i // len(across)] + across[i % len(across)]
        cells += _load_vector(pointer, stride, inside[i], OUTSIDE, SPEC.widths[i % len(across)], SPEC.wide)
    return cells


@device_function
def _steps(strides: tl.tuple, OFFSETS: tl.constexpr) -> tl.tuple:
    """The offsets of a grid's rows, and those along a row, which tend to fit inside the instruction.

    Add them to a pointer only where it is used. Triton 3.6 fails to compile a list of pointers made from one another.
    """
    LAST: tl.constexpr = len(strides) - 1
    outer, across = [], []
    for a in tl.static_range(LAST):
        outer += [strides[a]]
    for i in tl.static_range(len(OFFSETS.offsets[LAST])):
        across += [strides[LAST] * OFFSETS.offsets[LAST][i]]
    return spread_over(strides[0] * 0, outer, OFFSETS), across


@device_function
def _load_vector(
    pointer: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    OUTSIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    if WIDTH > 1:
        pointer, mask = pointer[:, :, None] + tl.arange(0, WIDTH) * stride, mask[:, :, None]
    vector = tl.load(pointer, mask=mask, other=OUTSIDE)
    if vector.dtype.primitive_bitwidth == 16:
        vector = vector.to(tl.float32)
    elif vector.dtype == tl.int64 and not WIDE:
        vector = tl.where(vector >> 32 == 0, vector.to(tl.int32), -1)
    return _split(vector, WIDTH) if WIDTH > 1 else [vector]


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
        evens, odds = [], []
        for i in tl.static_range(0, len(cells), 2):
            evens, odds = evens + [cells[i]], odds + [cells[i + 1]]
        vector = tl.join(_joined(evens), _joined(odds))
        vector = tl.reshape(vector, [vector.shape[0], vector.shape[1], len(cells)])
    return vector


@device_function
def store(
    tensor: tl.tensor,
    strides: tl.tuple,
    first: tl.tensor,
    threads: tl.tensor,
    results: tl.tuple,
    numbers: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """Writes the results of the threads from `first` on. The first thread of a pack writes for all of it."""
    WIDTH: tl.constexpr = SPEC.store * SPEC.pack
    STACKED: tl.constexpr = SPEC.width == 1 or SPEC.transposes
    ROWS: tl.constexpr = SPEC.blocks * (SPEC.planes if STACKED else 1)
    if SPEC.transposes:
        results = [tl.reshape(tl.trans(tile), [ROWS, 1]) for tile in results]
    row = tl.arange(0, ROWS // SPEC.pack) * SPEC.pack
    positions = locate(first, row, threads, numbers, STACKED, SPEC)
    offset = dot(positions, strides)
    if SPEC.pack > 1:
        offset = offset // WIDTH * WIDTH  # exact; it lets the compiler see that the vector is aligned
    down, across = _steps(strides, static(SPEC.stores))
    sizes = fetch(numbers, static(SPEC.sizes), SPEC.wide)
    inside = masks((first + row % SPEC.blocks < threads)[:, None], positions, sizes, static(SPEC.stores))
    for i in tl.static_range(len(inside)):
        pointer = tensor + offset + down[i // len(across)] + across[i % len(across)]
        if WIDTH == 1:
            tl.store(pointer, results[i], mask=inside[i])
        else:
            if SPEC.pack > 1:
                vector = tl.reshape(results[i], [ROWS // WIDTH, 1, WIDTH])
            else:
                cells = []
                for j in tl.static_range(WIDTH):
                    cells += [results[i * WIDTH + j]]
                vector = _joined(cells)
            along = tl.arange(0, WIDTH) * (1 if SPEC.pack > 1 else strides[len(strides) - 1])
            tl.store(pointer[:, :, None] + along, vector, mask=inside[i][:, :, None])
