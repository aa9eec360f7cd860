"""What a kernel is compiled for. These are dataclasses because Triton would take tuples apart."""

from dataclasses import dataclass

Table = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class ArgRefs:
    """Where a kernel finds some integers: each is `scalars[index] * factor`, or just `factor` if index is -1."""

    indices: tuple[int, ...] = ()
    factors: tuple[int, ...] = ()


@dataclass(frozen=True)
class Offsets:
    """Points around a corner: every combination of the offsets along each axis, row-major."""

    offsets: Table = ()
    checked: tuple[bool, ...] = ()  # the axes along which a point can be out of bounds


@dataclass(frozen=True)
class Stage:
    """Makes a new list of items from an old one, by combining neighbours along one axis."""

    axis: int
    groups: Table  # for each new item, those that it combines, in scan order; the new are numbered after the old
    ends: tuple[int, ...] = ()  # for each item, the offset of its last cell; kept only where padding can tie


@dataclass(frozen=True)
class AxisSpec:
    block: int  # neighbouring positions that a thread computes
    step: int  # cells between the origins of neighbouring blocks; 0 if origins are found at run time
    lanes: int  # threads that share a window
    span: int  # cells that one iteration of the loop covers; 0 if the loop does not move along this axis
    gap: int  # cells between the taps of a window
    dilation: int  # the same, before the division by the windows' scale
    counted: bool  # the divisor varies along this axis
    winners: str  # what this axis adds to one: an "index", an "offset", or "" if the tables hold all of it
    offset_unit: int  # the cells that one step of an offset stands for
    windows: ArgRefs  # source, step, first, last, and the scale as a divisor
    counts: ArgRefs  # the same, for the windows whose lengths divide
    block_count: ArgRefs  # a divisor: how many blocks the axis has
    iterations: ArgRefs  # a divisor: how many iterations cover a window


@dataclass(frozen=True)
class KernelSpec:
    """A program computes `program_blocks` blocks in each of `planes` planes, as a tile of [height, width]."""

    kernel: str  # gather, walk, scatter, spread, redo or fill
    reduction: str
    wide: bool  # 64-bit offsets
    warps: int
    height: int
    width: int = 1
    program_blocks: int = 1
    axes: tuple[AxisSpec, ...] = ()

    plane_axis: int = -1  # -1 for none, as for the other axes below
    planes: int = 1  # consecutive if they lie across the tile; spread evenly over their axis if `width` is 1
    transposes: bool = False  # the planes are consecutive in src, but not in dst
    lanes: int = 1  # over all axes
    loops: bool = False
    walk_axis: int = -1
    walk_taps: int = 0
    walks_whole_windows: bool = False  # each has `walk_taps` depths, if padding counts
    slide_axis: int = -1
    shared_axis: int = -1
    slab_axis: int = -1  # the outermost pooled one of a scatter
    slab: int = 0  # the cells of dst that each of its programs owns

    loads: Offsets = Offsets()  # where a thread loads, from its origin
    vector: int = 1  # the most elements in one load along the last axis
    widths: tuple[int, ...] = ()  # the elements in each of them
    cells: Offsets = Offsets()  # the cells that the loads bring
    reduce_stages: tuple[Stage, ...] = ()
    reads: int = 1  # the items that the last stage leaves
    results: int = 1  # a thread's, which are more than that on a slide
    block: Offsets = Offsets()  # their positions
    stores: Offsets = Offsets()
    store: int = 1  # a thread's results in one store along the last axis
    pack: int = 1  # neighbouring threads whose results make one store

    fields: int = 1  # the tiles of a partial result: its value, then what is known of its winner
    lowest: float = 0.0  # the value of a cell outside the source
    reads_winners: bool = False
    writes_winners: bool = False
    padding_winner: int = 0  # read outside the source, where it must lose every tie
    input_winners: Offsets = Offsets()  # what each cell of the forward's input adds to a winner, in index strides
    output_winners: Offsets = Offsets()  # and what each of its outputs takes away
    in_order: bool = True  # whether these meet a window's cells in scan order: the stages, a walk and a slide,
    loops_in_order: bool = True  # the loop,
    shares_in_order: bool = True  # and the exchange along the shared axis

    totals: ArgRefs = ArgRefs()  # threads, the constant divisor, the loop's iterations or the walk's length, programs
    sharing: ArgRefs = ArgRefs()  # a window's taps, the rows between two, and the largest power of two below the taps
    leftover: ArgRefs = ArgRefs()  # a bound on what is left of a winner; what a shared cell and a shared tap add to it
    rotation: ArgRefs = ArgRefs()  # for the winners that are read: a factor, then a divisor
    slabs: ArgRefs = ArgRefs()  # dst's cells; its cells and windows at one `slab_axis`; the index strides as divisors
    sizes: ArgRefs = ArgRefs()  # these have an entry for each axis
    index_strides: ArgRefs = ArgRefs()
    strides: tuple[ArgRefs, ...] = ()  # by role

    ptx: bool = False  # the target takes NVIDIA's own instructions; set when the kernel is built

    @property
    def name(self) -> str:
        """As a profiler shows it."""
        return f"flagpool_{self.reduction}_{self.kernel}"
