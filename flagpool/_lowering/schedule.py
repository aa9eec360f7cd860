"""How one launch shares out its work. A schedule changes how fast a problem is solved, never what is computed."""

from typing import NamedTuple


class AxisSchedule(NamedTuple):
    block: int = 1  # neighbouring positions that a thread computes
    taps: int = 0  # loads in one iteration of a loop over a run-time window; 0 compiles the windows in
    lanes: int = 1  # threads that share one window


PLAIN = AxisSchedule()  # for an untouched axis
ONE_CELL = AxisSchedule(1, 1)  # for an axis that is walked or shared, or looped over cell by cell


class Schedule(NamedTuple):
    axes: tuple[AxisSchedule, ...]
    vector: int = 1  # elements in a load along the last axis
    plane_axis: int = -1  # an untouched axis, of which a tile covers `planes` positions
    planes: int = 1
    neighbours: bool = False  # those planes are consecutive, as channels are; otherwise spread evenly
    rows: int = 128  # the tile's other side: blocks times lanes
    warps: int = 4
    pack: bool = False  # neighbouring threads pool their results into vector stores
    walk_length: int = 0  # positions that a thread walks along the first pooled axis; 0 does not walk
    slides: bool = False  # a block's windows along the first pooled axis share the work on their common middle
    shared_axis: int = -1  # along which each thread reads one cell, and gets the rest of its window from the others
    kernel: str = "gather"  # or scatter, spread, redo or fill
