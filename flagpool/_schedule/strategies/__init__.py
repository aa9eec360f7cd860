"""The ways to solve a problem. Each module says when it `applies`, and makes a `candidate` from what it picks.

Those in LAUNCHES make a problem, perhaps with its axes reordered, and a schedule for it. Those in PASSES make a series
of problems, each of which is then scheduled like any other.
"""

from flagpool._schedule.strategies import bins, by_axes, by_chunks, channels, rows, scatter, shared, spread, tiny

TAILORED = {"rows": rows, "channels": channels, "shared": shared, "scatter": scatter, "spread": spread}
LAUNCHES = {**TAILORED, "bins": bins, "tiny": tiny}  # the last two trade some speed for few kernels
PASSES = {"by_axes": by_axes, "by_chunks": by_chunks}
