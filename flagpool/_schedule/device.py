from typing import NamedTuple

REGISTER_FILE, RESIDENT_THREADS = 65536, 2048  # of a multiprocessor, on every GPU that we know


class Device(NamedTuple):
    """All that the planner knows of a GPU."""

    multiprocessors: int
    warp_size: int
    l2_bytes: int
    gigabytes_per_second: float  # of its memory

    def share(self, threads: float) -> float:
        """The part of the GPU that so many threads fill."""
        return threads / (self.multiprocessors * RESIDENT_THREADS)


H100 = Device(132, 32, 50 * 2**20, 3400)  # for planning where there is no GPU
