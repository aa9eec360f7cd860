"""Times PyTorch's own filters, for the bounds in `flagpool/_ops/stock.py`: `python -m benchmark.survey ROWS`.

With `--benchmark`, cuDNN tries its kernels on each filter, which takes a third of a second.
"""

import gzip
import json
import sys
from dataclasses import replace

import torch

from benchmark import filters, timing

_SEED, _COUNT = 3, 400
_DTYPES = "float32", "float16", "bfloat16"


def surveyed():
    """Random filters, and twins in channels-last, where cuDNN's kernels differ most from one call to the next."""
    for each in filters.load(_SEED, _COUNT):
        yield each
        dtypes = {1: (), 2: _DTYPES, 3: _DTYPES[:2]}[len(each.kernel)] if each.shape[1] > 1 and each.side <= 9 else ()
        for dtype in dtypes:
            if (dtype, "channels_last") != (each.dtype, each.layout):
                yield replace(each, name=f"{each.name}+cl-{dtype}", dtype=dtype, layout="channels_last")


def row_of(each):
    """In microseconds, with a warm cache, which can only lower a bound."""
    x, options = each.input(), each.call("forward").options
    arguments = options.stride, options.padding, options.dilation, False, options.output_padding, options.groups
    y = each.pool(x)
    calls = {
        "forward": lambda: each.pool(x),
        "backward": lambda: torch.ops.aten.convolution_backward(y, x, each.weight, None, *arguments, (1, 0, 0)),
    }
    row = {"workload": each.name, "cudnn.benchmark": torch.backends.cudnn.benchmark}
    for direction, call in calls.items():
        call()
        row[direction] = round(timing.queued([call], launches=8) * 1e6, 1)
    return row


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = "--benchmark" in sys.argv[2:]
    with gzip.open(sys.argv[1], "wt") as file:
        for each in surveyed():
            print(json.dumps(row_of(each)), file=file, flush=True)
