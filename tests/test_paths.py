from dataclasses import replace

import pytest
import torch

from tests import paths
from tests.cases import check, planning_only, succeeds
from tests.huge import check_huge


@pytest.mark.parametrize("wide", [False, True], ids=["32-bit", "64-bit"])
@pytest.mark.parametrize("name", paths.CASES)
def test_path(name, wide):
    tiles = check(replace(paths.CASES[name], wide=wide))
    assert {tile.wide for tile in tiles} == {wide}
    assert (len(tiles) > 2) == name.startswith("passes")


def test_the_cases_reach_every_path():
    reached = set()
    for case in paths.CASES.values():
        with planning_only(case.busy) as kernels:
            paths.run(case, "cpu")
        reached.update(*(paths.features(tile) for tile, _, _ in kernels))
    assert paths.EVERY_FEATURE - reached == set()


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_path_compiles(target):
    output = succeeds("-m", "tests.paths", "compile", target, TRITON_INTERPRET=None)
    assert int(output.split()[1]) >= 2 * len(paths.CASES)


@pytest.mark.gpu
def test_every_path_past_two_to_the_31():
    for case in paths.CASES.values():
        sample = torch.zeros(1, *case.shape[1:])
        batch = 2**31 // max(sample.numel(), case.pool(sample)[0].numel()) + 2
        check_huge(replace(case, shape=(batch, *case.shape[1:]), dtype="float16"))
