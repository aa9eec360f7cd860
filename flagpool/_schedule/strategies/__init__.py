"""The ways to solve a problem. Each module says when it `applies`, and offers `candidates`; `choose` picks one.

Those in LAUNCHES offer a problem, perhaps with its axes reordered, and a schedule for it. Those in PASSES offer a series
of problems, each of which is then scheduled like any other.
"""

from flagpool._schedule.strategies import by_axes, by_chunks, channels, rows, scatter, shared, tiny

LAUNCHES = {"tiny": tiny, "rows": rows, "channels": channels, "shared": shared, "scatter": scatter}
PASSES = {"by_axes": by_axes, "by_chunks": by_chunks}
