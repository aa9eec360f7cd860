"""Adds the options of the tests and the benchmark. With no GPU, the kernels run in Triton's interpreter."""

import importlib.util
import os
from collections import Counter

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def pytest_addoption(parser):
    add = parser.getgroup("flagpool").addoption
    add("--ref", choices=("cpu", "cuda"), default="cpu", help="compare with float64 ATen on this device")
    add("--cases", type=int, help="random cases to run (default: 5000 on a GPU, 150 in the interpreter)")
    add("--all", action="store_true", help="without a GPU, also run the slow cases that `sampled` leaves out")
    add("--level", choices=("core", "comprehensive"), default="core", help="comprehensive adds channels-last twins")
    add(
        "--sets",
        default="listed,field,hard,sweep,twisted",
        help="the workloads to time; sweep:SEED:COUNT draws other random ones",
    )
    add("--warmup", type=int, default=5, help="replays before a benchmark is timed")
    add("--iter", type=int, default=20, help="timed replays of a benchmark")
    add("--record", choices=("none", "log"), default="none", help="log writes result-benchmark.log, as JSON lines")
    add("--dtypes", action="append", default=[], help="benchmark in these dtypes instead (repeat it, or use commas)")
    add("--peers", default="", help="also time these, comma-separated: inductor, cudnn, flaggems")
    add("--cudnn-benchmark", action="store_true", help="let PyTorch choose among cuDNN's convolutions by timing them")


def pytest_configure(config):
    if importlib.util.find_spec("triton") is None:
        raise pytest.UsageError('this torch came without Triton: pip install ".[cpu]"')
    if config.getoption("--ref") == "cuda" and not HAS_GPU:
        raise pytest.UsageError("--ref cuda needs a GPU")
    torch.backends.cudnn.benchmark = config.getoption("--cudnn-benchmark")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
    elif not INTERPRETED:
        from flagpool._runtime.native import bindings

        bindings.build()  # or it would come into use halfway through


def pytest_report_header():
    where = "no GPU in use, so kernels run in Triton's interpreter" if INTERPRETED else torch.cuda.get_device_name()
    return f"flagpool: torch {torch.__version__}; {where}"


def pytest_collection_modifyitems(config, items):
    """Without a GPU, keep only every nth case of a test that is marked `sampled(n)`, from the first on."""
    if INTERPRETED and not config.getoption("--all"):
        seen, left_out = Counter(), []
        for item in items:
            marker = item.get_closest_marker("sampled")
            if marker:
                if seen[item.function] % marker.args[0]:
                    left_out.append(item)
                seen[item.function] += 1
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if INTERPRETED and item.get_closest_marker("gpu"):
        pytest.skip("needs a GPU")
