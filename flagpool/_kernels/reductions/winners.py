"""How a winner names a cell.

Along each axis an index counts from the start of the axis, and an offset from the start of the window. So a winner is
what its cell adds, less what its window takes away, and windows that share a cell can share the first of those. Each
of the two is a base that depends on the thread, plus an entry of a table in the spec.
"""

import triton.language as tl

from flagpool._kernels.indexing import device_function, fetch, spread_over, static, windows_of
from flagpool._kernels.ptx import opaque


@device_function
def table(scalars: tl.tuple, OFFSETS: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    strides = fetch(scalars, static(SPEC.winners.index_strides), SPEC.wide)
    return spread_over(opaque(strides[0] * 0, SPEC.ptx), strides, OFFSETS)


@device_function
def forward_windows(scalars: tl.tuple, A: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """The stride of the forward's windows along an axis, and the start of its first one."""
    windows = windows_of(scalars, static(SPEC.axes[A].windows), SPEC.wide)
    scale = windows.scale[0]
    return (scale, scale - windows.last) if SPEC.winners.of_a_backward else (windows.step, windows.first)


@device_function
def input_base(cells: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """What a cell of the forward's input adds."""
    strides = fetch(scalars, static(SPEC.winners.index_strides), SPEC.wide)
    base = strides[0] * 0
    for a in tl.static_range(len(cells)):
        if SPEC.axes[a].adds_index:
            base += cells[a] * strides[a]
        elif SPEC.axes[a].adds_offset:
            _, first = forward_windows(scalars, a, SPEC)
            base += (cells[a] - first) // SPEC.axes[a].offset_unit * strides[a]
    return base


@device_function
def output_base(positions: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """What a window of the forward takes away."""
    strides = fetch(scalars, static(SPEC.winners.index_strides), SPEC.wide)
    base = strides[0] * 0
    for a in tl.static_range(len(positions)):
        if SPEC.axes[a].adds_offset:
            step, _ = forward_windows(scalars, a, SPEC)
            base += positions[a] * step // SPEC.axes[a].offset_unit * strides[a]
    return base
