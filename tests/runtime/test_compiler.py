"""Compiling, which needs no GPU. The interpreter has to be off for it, so each test is a program of its own."""

from tests.cases import succeeds

KERNELS = """
import sys, time, warnings
from benchmark.workloads import Workload
from flagpool._runtime import build, compiler
from tests.schedule.test_planner import plans_of
kernels = [plan.steps[0].launch.kernel for plan in plans_of(Workload("max_pool1d", [1, 1, 8], {"kernel_size": 2}))]
target = build.Target("cuda", 90, 32)
"""


def test_other_processes_compile_side_by_side_and_leave_this_one_alone(tmp_path):
    program = f"""{KERNELS}
compiler.build = lambda kernel, target, only_if_cached=True: build.build(kernel, target, True)
filters = list(warnings.filters)
futures = [compiler.request(kernel, target, 0) for kernel in kernels + kernels]
print(*(future.result().name for future in futures[:2]), futures[:3] == futures[3:], futures[2].exception())
assert all(entry in warnings.filters for entry in filters)
"""
    output = succeeds("-W", "error", "-c", program, TRITON_INTERPRET=None, TRITON_CACHE_DIR=str(tmp_path))
    assert output == "flagpool_max_gather flagpool_max_grad_gather True None\n"


def test_a_worker_that_cannot_start_costs_only_time_and_options_reach_the_compiler(tmp_path):
    program = f"""{KERNELS}
sys.executable = "/bin/false"
compiled = compiler.request(kernels[0], target, 0).result()
on_amd = build.build(kernels[0], build.Target("hip", "gfx942", 64))
print(compiled.metadata.debug, "pointer_range" in compiled.asm["ttir"], "pointer_range" in on_amd.asm["ttir"])
"""
    environment = {"TRITON_INTERPRET": None, "TRITON_STORE_BINARY_ONLY": None, "TRITON_CACHE_DIR": str(tmp_path)}
    assert succeeds("-c", program, TRITON_DEBUG="1", **environment) == "True False True\n"
