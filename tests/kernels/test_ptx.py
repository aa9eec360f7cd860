"""The inline PTX computes what the plain Triton beside it does. On a GPU, every other test of a kernel shows that."""

from dataclasses import replace

import pytest

from tests import filters, paths
from tests.cases import DEVICE, check
from tests.ptx_emulator import emulating_ptx

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="the GPU runs the PTX itself")


@pytest.mark.parametrize(
    ("name", "instructions"),
    [
        ("tiny max", ["setp.gt.f32", "setp.lt.s32 p, $6, 0", "setp.eq.b32", "ld.global.u8"]),
        ("max of rows", ["prmt.b32", "mul.wide"]),
        ("max exchanged", ["setp.eq.and.f32", "setp.neu.f32", "setp.lt.u32"]),
        ("max walked in pairs", ["setp.eq.f16x2"]),
        ("odd planes", ["rcp.approx"]),
    ],
)
def test_a_path_is_right_with_its_ptx(name, instructions):
    with emulating_ptx() as snippets:
        check(paths.CASES[name])
    for instruction in instructions:
        assert any(instruction in snippet for snippet in snippets), instruction


def test_a_filter_widens_bfloat16_and_skips_padding_rightly_with_its_ptx():
    with emulating_ptx() as snippets:
        filters.check(replace(paths.FILTERS["trained channels"], weights="random special"))
    for instruction in ("0xffff0000", "@$4 fma"):
        assert any(instruction in snippet for snippet in snippets), instruction
