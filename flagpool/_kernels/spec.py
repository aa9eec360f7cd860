"""What a kernel is compiled for. These are dataclasses because Triton would take tuples apart."""

from dataclasses import dataclass

from flagpool._problem.problem import Reduction


@dataclass(frozen=True)
class ArgRefs:
    """Where a kernel finds some integers: each is `numbers[index] * factor`, or just `factor` if index is -1."""

    indices: tuple[int, ...]
    factors: tuple[int, ...]


@dataclass(frozen=True)
class Offsets:
    """Points around a corner: every combination of the offsets along each axis, row-major."""

    offsets: tuple[tuple[int, ...], ...]
    checked: tuple[bool, ...] = ()  # the axes along which a point can be out of bounds


@dataclass(frozen=True)
class AxisSpec:
    block: int  # neighbouring positions that a thread computes
    step: int  # cells between the origins of neighbouring blocks; 0 if origins are found at run time
    lanes: int  # threads that share a window
    span: int  # cells that one turn of the loop covers; 0 if the loop does not move along this axis
    dilation: int
    counted: bool  # the divisor varies along this axis
    windows: ArgRefs  # source, step, first, last, and the scale as a divisor
    counts: ArgRefs  # the same, for the windows whose lengths divide
    blocks: ArgRefs  # a divisor: how many blocks the axis has
    iterations: ArgRefs  # a divisor: how many iterations cover a window


@dataclass(frozen=True)
class KernelSpec:
    """A program computes `blocks` times `planes` blocks, with `lanes` elements of a [height, width] tile each."""

    reduction: Reduction
    wide: bool  # 64-bit offsets
    short: bool  # each 64-bit argument holds four 16-bit numbers
    blocks: int  # in each plane
    height: int
    width: int
    warps: int
    axes: tuple[AxisSpec, ...]

    plane_axis: int  # -1 for none
    planes: int  # consecutive if they lie across the tile; spread evenly over their axis if `width` is 1
    transposes: bool  # the planes are consecutive in src, but not in dst
    walk_axis: int  # -1 for none
    walk_taps: int
    lanes: int  # over all axes
    loops: bool

    loads: Offsets  # where a thread loads, from its origin
    vector: int  # the most elements in one load along the last axis
    widths: tuple[int, ...]  # the elements in each of them
    cells: Offsets  # the cells that the loads bring
    reduce_stages: tuple[
        tuple[tuple[int, ...], ...], ...
    ]  # stages, in which each item combines some of the stage before
    block: Offsets  # the positions of the last stage's items
    results: int  # how many those are
    stores: Offsets
    store: int  # a thread's results in one store along the last axis
    pack: int  # neighbouring threads whose results make one store

    totals: ArgRefs  # threads, the constant divisor, and the loop's iterations or the walk's run
    sizes: ArgRefs  # these five have an entry for each axis
    src: ArgRefs
    dst: ArgRefs
    indices: ArgRefs
    index_strides: ArgRefs

    ptx: bool = False  # the target takes NVIDIA's own instructions
