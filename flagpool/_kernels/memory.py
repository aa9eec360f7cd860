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
    widened_in_pairs,
    widened_in_place,
)


@device_function
def load(
    tensors: Tensors, origins: tl.tuple, limits: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr, live: tl.tensor = True
) -> tl.tuple:
    """Return a tile for each element that a thread reads from src, and one for each argmax beside it, if any.

    A thread that is not `live` reads only padding.
    """
    inside = masks(tl.full([SPEC.tile.height, 1], True, tl.int1) & live, origins, limits, static(SPEC.memory.loads))
    vectors = _vectors(tensors.src, False, origins, inside, scalars, SPEC)
    argmaxes = _vectors(tensors.src_argmax, True, origins, inside, scalars, SPEC) if SPEC.argmax.is_read else ()
    if SPEC.memory.fences:
        fence(SPEC.ptx)
    return _elements(vectors, False, origins[0], SPEC), _elements(argmaxes, True, origins[0], SPEC)


@device_function
def load_outputs(
    dst: tl.tensor, output_indices: tl.tuple, inside: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """Return a tile for each output of a thread's block, from where `store` puts it. `inside` masks each vector."""
    STRIDES: tl.constexpr = SPEC.memory.strides.dst
    strides = fetch(scalars, STRIDES, SPEC.int64_index)
    corner = dst + offset_of(output_indices, strides, STRIDES, SPEC)
    steps, vectors = _steps(strides, STRIDES, static(SPEC.memory.stores), SPEC.ptx), []
    for i in tl.static_range(len(inside)):
        vectors += [_load_vector(moved(corner, steps[i]), strides[len(strides) - 1], inside[i], 0, SPEC.memory.store)]
    return _elements(vectors, False, output_indices[0], SPEC)


@device_function
def prefetch(tensors: Tensors, origins: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> None:
    """Ask the L2 cache for a block's own elements. Its neighbours ask for its halo."""
    _prefetch(tensors.src, static(SPEC.memory.strides.src), origins, scalars, SPEC)
    if SPEC.argmax.is_read:
        _prefetch(tensors.src_argmax, static(SPEC.memory.strides.src_argmax), origins, scalars, SPEC)


@device_function
def _prefetch(
    tensor: tl.tensor, STRIDES: tl.constexpr, origins: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr
) -> None:
    """Prefetch from one tensor. The threads that share a cache line take turns over the block's rows."""
    strides = fetch(scalars, STRIDES, SPEC.int64_index)
    turn, elements = tl.arange(0, SPEC.tile.height)[:, None], []
    if SPEC.tile.width > 1:
        turn = tl.arange(0, SPEC.tile.width)[None, :] // 4
    for a in tl.static_range(len(origins)):
        element = origins[a]
        if SPEC.axes[a].step > 1 and (a < len(origins) - 1 or SPEC.tile.width > 1):
            element, turn = element + turn % SPEC.axes[a].step, turn // SPEC.axes[a].step
        elements += [element]
    into_the_cache(tensor + offset_of(elements, strides, STRIDES, SPEC), SPEC.ptx)


@device_function
def _vectors(
    tensor: tl.tensor,
    IS_ARGMAX: tl.constexpr,
    origins: tl.tuple,
    inside: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Load a thread's vectors from src or from the argmax beside it. Padding reads as the reduction's identity."""
    WIDTHS: tl.constexpr = SPEC.memory.widths
    STRIDES: tl.constexpr = SPEC.memory.strides.src_argmax if IS_ARGMAX else SPEC.memory.strides.src
    OUTSIDE: tl.constexpr = SPEC.argmax.of_padding if IS_ARGMAX else SPEC.reduction.identity
    strides = fetch(scalars, STRIDES, SPEC.int64_index)
    corner = tensor + offset_of(origins, strides, STRIDES, SPEC)
    steps = _steps(strides, STRIDES, static(SPEC.memory.loads), SPEC.ptx)
    stride, vectors = strides[len(strides) - 1], []
    for i in tl.static_range(len(inside)):
        pointer = moved(corner, steps[i])
        if IS_ARGMAX and SPEC.tile.width * WIDTHS[i % len(WIDTHS)] == 1:
            vectors += [lone_integer(pointer, inside[i], OUTSIDE, SPEC.ptx)]
        else:
            vectors += [_load_vector(pointer, stride, inside[i], OUTSIDE, WIDTHS[i % len(WIDTHS)])]
    return vectors


@device_function
def _elements(vectors: tl.tuple, IS_ARGMAX: tl.constexpr, index: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Return a tile for each element of the vectors, widened for arithmetic."""
    elements = []
    if len(vectors) * SPEC.tile.width == 1 and SPEC.memory.pack > 1:
        vectors = [widened_in_place(each, SPEC.ptx) for each in vectors]
    for i in tl.static_range(len(vectors)):
        vector = vectors[i]
        if len(SPEC.filter.axes) > 0 and (len(vector.shape) > 2 or SPEC.filter.has_plane_vectors):
            vector = widened_in_pairs(vector, SPEC.ptx)
        vector = as_index(unpacked(vector, SPEC.ptx), index) if IS_ARGMAX else widened(vector)
        if vector.dtype.is_int():
            vector = opaque(vector, SPEC.ptx)
        elements += split(vector, vector.shape[2]) if len(vector.shape) > 2 else [vector]
    return elements


@device_function
def offset_of(output_indices: tl.tuple, strides: tl.tuple, REFS: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """Return the offset of some indices. The plane axis is added last, so that a thread's planes share the rest."""
    total = 0
    for a in tl.static_range(SPEC.tile.plane_axis + 1 - len(output_indices), SPEC.tile.plane_axis + 1):
        if REFS.indices[a] < 0:
            total += output_indices[a] * strides[a]
        else:
            total += product(output_indices[a], strides[a], REFS.factors[a], SPEC.ptx)
    return total


@device_function
def _steps(strides: tl.tuple, REFS: tl.constexpr, OFFSETS: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Return, for each point of a grid, the list of offsets that lead to it from the corner.

    Add them to a pointer only where it is used: Triton 3.6 fails to compile a list of pointers made from one another.
    """
    points = [[]]
    for a in tl.static_range(len(strides)):
        steps, grown = [], []
        for i in tl.static_range(len(OFFSETS.offsets[a])):
            steps += [step_of(strides[a], OFFSETS.offsets[a][i], REFS, a, PTX)]
        for i in tl.static_range(len(points)):
            grown += [points[i] + step for step in steps]
        points = grown
    return points


@device_function
def step_of(
    stride: tl.tensor, ELEMENTS: tl.constexpr, REFS: tl.constexpr, A: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    """Return the offsets, none or one, that lead so many elements along axis A. In 64 bits, a constant one is free."""
    if ELEMENTS == 0:
        step = []
    elif REFS.indices[A] < 0:
        step = [stride.to(tl.int64) * ELEMENTS]
    else:
        step = [wide_product(stride, ELEMENTS, REFS.factors[A], PTX)]
    return step


@device_function
def moved(pointer: tl.tensor, steps: tl.tuple) -> tl.tensor:
    """Return the pointer plus all the steps."""
    for i in tl.static_range(len(steps)):
        pointer += steps[i]
    return pointer


@device_function
def _load_vector(
    pointer: tl.tensor, stride: tl.tensor, mask: tl.tensor, OUTSIDE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Load WIDTH neighbouring elements in each thread, or OUTSIDE where the mask is false."""
    if WIDTH > 1:
        pointer, mask = pointer[:, :, None] + tl.arange(0, WIDTH) * stride, mask[:, :, None]
    if pointer.dtype.element_ty.is_int_signed() and pointer.dtype.element_ty.primitive_bitwidth < 32:
        # Triton packs a negative `other` into a word with its sign spread over the neighbours, which then read as -1.
        vector = tl.where(mask, widened(tl.load(pointer, mask=mask, other=0)), OUTSIDE)
    else:
        vector = tl.load(pointer, mask=mask, other=OUTSIDE)
    return vector


@device_function
def widened(elements: tl.tensor) -> tl.tensor:
    """Return the elements in the type that they are summed or compared in, which has at least 32 bits."""
    if elements.dtype.primitive_bitwidth < 32:
        elements = elements.to(tl.float32 if elements.dtype.is_floating() else tl.int32)
    return elements


@device_function
def as_index(argmaxes: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Return the argmax in the type of `like`. One that is too large for that type becomes -1, which names nothing."""
    if argmaxes.dtype.primitive_bitwidth > like.dtype.primitive_bitwidth:
        argmaxes = tl.where(argmaxes >> 32 == 0, argmaxes.to(tl.int32), -1)
    return argmaxes.to(like.dtype)


@device_function
def split(vector: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Return a [height, width, WIDTH] tensor as WIDTH tiles. Registers are renamed, and nothing moves."""
    if WIDTH == 2:
        even, odd = tl.split(vector)
        elements = [even, odd]
    else:
        even, odd = tl.split(tl.reshape(vector, [vector.shape[0], vector.shape[1], WIDTH // 2, 2]))
        evens, odds, elements = split(even, WIDTH // 2), split(odd, WIDTH // 2), []
        for i in tl.static_range(WIDTH // 2):
            elements += [evens[i], odds[i]]
    return elements


@device_function
def joined(elements: tl.tuple) -> tl.tensor:
    """Return a list of tiles as one [height, width, len(elements)] tensor, which undoes `split`."""
    if len(elements) == 2:
        vector = tl.join(elements[0], elements[1])
    else:
        vector = tl.join(joined(every(elements, 0, 2)), joined(every(elements, 1, 2)))
        vector = tl.reshape(vector, [vector.shape[0], vector.shape[1], len(elements)])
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
    """Write the results of the program whose first block is `first`, to dst or to the argmax beside it.

    If stores are packed, the first thread of a pack writes for all of it. `depth` is the index that a walk has reached.
    """
    WIDTH: tl.constexpr = SPEC.memory.store * SPEC.memory.pack
    STACKED: tl.constexpr = SPEC.tile.width == 1 or SPEC.tile.transposes
    ROWS: tl.constexpr = SPEC.tile.blocks * (SPEC.tile.planes if STACKED else 1)
    strides = fetch(scalars, STRIDES, SPEC.int64_index)
    threads = number(scalars, static(SPEC.tile.threads), SPEC.int64_index)
    for a in tl.static_range(len(strides)):
        if SPEC.axes[a].is_walked:
            tensor += depth * strides[a]
    if SPEC.tile.transposes:
        results = [tl.reshape(tl.trans(tile), [ROWS, 1]) for tile in results]
    row = tl.arange(0, ROWS // SPEC.memory.pack) * SPEC.memory.pack
    output_indices = locate(first, row, threads, scalars, STACKED, SPEC)
    offset = offset_of(output_indices, strides, STRIDES, SPEC)
    if SPEC.memory.pack > 1:
        offset = offset // WIDTH * WIDTH  # exact; it lets the compiler see that the vector is aligned
    steps = _steps(strides, STRIDES, static(SPEC.memory.stores), SPEC.ptx)
    live = first + row % SPEC.tile.blocks < threads
    if SPEC.exchange.axis >= 0:
        live &= row % SPEC.tile.blocks < whole_rows(scalars, SPEC)
    inside = masks(
        live[:, None],
        output_indices,
        fetch(scalars, static(SPEC.memory.sizes), SPEC.int64_index),
        static(SPEC.memory.stores),
    )
    for i in tl.static_range(len(inside)):
        pointer = moved(tensor + offset, steps[i])
        if WIDTH == 1:
            tl.store(pointer, results[i], mask=inside[i])
        else:
            if SPEC.memory.pack > 1:
                vector = tl.reshape(results[i], [ROWS // WIDTH, 1, WIDTH])
            else:
                elements = []
                for j in tl.static_range(WIDTH):
                    elements += [results[i * WIDTH + j]]
                vector = joined(elements)
            along = tl.arange(0, WIDTH) * (1 if SPEC.memory.pack > 1 else strides[len(strides) - 1])
            tl.store(pointer[:, :, None] + along, vector, mask=inside[i][:, :, None])


@device_function
def whole_rows(scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """Return how many blocks of an exchanging program have their whole windows in it. The next program starts there."""
    return SPEC.tile.blocks - (SPEC.exchange.taps - 1) * number(scalars, static(SPEC.exchange.unit), SPEC.int64_index)
