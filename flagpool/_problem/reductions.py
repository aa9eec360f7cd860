"""What becomes of the cells of a window. The planner knows a reduction by these fields alone."""

from typing import NamedTuple


class Reduction(NamedTuple):
    name: str  # by which `_kernels/reductions` picks its code
    selects: bool = False  # the result is one of the cells: their order decides ties, and passes need no wider type
    routes: bool = False  # each cell goes to the one position that its winner names, so neighbours share no work
    weighs: bool = False  # each cell is divided by a count of its own, rather than each result


MEAN = Reduction("mean")  # an average's forward, and a backward that can divide last
WEIGHTED_SUM = Reduction("weighted_sum", weighs=True)  # an average's backward
MAX = Reduction("max", selects=True)
MAX_GRAD = Reduction("max_grad", routes=True)
ZERO = Reduction("zero")  # reads nothing
