from dataclasses import replace

import pytest
import torch
import triton.language as tl
from triton.compiler.code_generator import CodeGenerator

from tests import paths
from tests.cases import check, specs, succeeds
from tests.huge import check_huge
from tests.tuple_lengths import confusable_functions


@pytest.mark.parametrize("int64_index", [False, True], ids=["32-bit", "64-bit"])
@pytest.mark.parametrize("name", paths.CASES)
@pytest.mark.sampled(2)
def test_path(name, int64_index):
    plans = check(replace(paths.CASES[name], int64_index=int64_index))
    assert {spec.int64_index for spec in specs(plans)} == {int64_index}
    assert (len(plans[0].steps) > 1) == name.startswith("passes")


def test_the_cases_reach_every_path():
    assert paths.EVERY_FEATURE - paths.reached(paths.CASES.values()) == set()


@pytest.mark.parametrize(("target", "step"), [("sm_90", 13), ("sm_90", 1), ("sm_80", 7), ("gfx942", 37), ("gfx942", 5)])
@pytest.mark.sampled(3)
def test_the_paths_compile_under_names_that_a_profile_can_tell_apart(target, step):
    names = succeeds("-m", "tests.paths", "compile", target, step, TRITON_INTERPRET=None).split()
    assert len(names) >= 2 * len(paths.CASES) // step
    assert all(name.startswith("flagpool_") for name in names)
    assert step > 1 or {"flagpool_mean_gather", "flagpool_max_gather", "flagpool_max_grad_gather"} <= set(names)


def test_that_would_notice_the_offsets_that_ptxas_gets_wrong():
    def ptx(*shifts):
        term = "mul.lo.s32 %m{0}, %x, %s{0}; shl.b32 %t{0}, %m{0}, {1}; add.s32 %o{0}, %t{0}, %c;"
        return " ".join(term.format(*each) for each in enumerate(shifts))

    assert paths.shifts_that_ptxas_mixes_up(ptx(2, 2, 1)) == [[4, 4, 2]]
    assert paths.shifts_that_ptxas_mixes_up(ptx(2, 2, 2)) == []


@pytest.mark.parametrize(
    ("lengths", "constant", "expected"),
    [((1, 2), 0, {"sum"}), ((0, 5), 0, {"sum"}), ((1, 2), 1, set()), ((0, 1), 0, set())],
)
def test_that_would_notice_the_calls_that_triton_confuses(lengths, constant, expected, monkeypatch):
    monkeypatch.setattr(CodeGenerator, "call_JitFunction", lambda *_: None)
    tile = object.__new__(tl.tensor)
    with confusable_functions() as found:
        CodeGenerator.call_JitFunction(None, sum, [(tile, tile), (tile,), 0], {})
        CodeGenerator.call_JitFunction(None, sum, [*((tile,) * n for n in lengths), constant], {})
    assert found == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", paths.CASES)
def test_every_path_past_two_to_the_31(name):
    case = paths.CASES[name]
    sample = torch.zeros(1, *case.shape[1:])
    batch = 2**31 // max(sample.numel(), case.pool(sample)[0].numel()) + 2
    check_huge(replace(case, shape=(batch, *case.shape[1:]), dtype="float16"))
