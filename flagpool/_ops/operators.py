"""The sixteen ATen pooling operators, and the `torch.nn.functional` names that reach them."""

from typing import NamedTuple


class Operator(NamedTuple):
    is_max: bool
    adaptive: bool
    dims: int
    backward: bool
    # What flagpool runs in place of a composite: a max that returns only "values", or "offsets" instead of indices,
    # or an adaptive average that stands for "mean". The report counts each under the name of its ATen operator.
    form: str = "aten"

    @property
    def family(self) -> str:
        """The function of `torch.nn.functional` that it serves."""
        return f"{'adaptive_' * self.adaptive}{'max' if self.is_max else 'avg'}_pool{self.dims}d"

    @property
    def name(self) -> str:
        prefix = "_" * (self.adaptive and not self.is_max)
        suffix = "_with_indices" * (self.is_max and not self.adaptive) + "_backward" * self.backward
        return prefix + self.family + suffix

    @property
    def warns_on_resize(self) -> bool:
        """Only ATen's structured kernels say that they resized an out tensor."""
        return self.family not in ("adaptive_avg_pool2d", "adaptive_avg_pool3d", "max_pool3d")

    @property
    def out_overload(self) -> str | None:
        """The overload that writes into a given tensor, if that has a CUDA kernel of its own."""
        if self.name == "_adaptive_avg_pool2d_backward":
            return None
        return f"{self.name.lstrip('_')}.{'grad_input' if self.backward else 'out'}"


OPERATORS = tuple(
    Operator(is_max, adaptive, dims, backward)
    for is_max in (False, True)
    for adaptive in (False, True)
    for dims in (2, 3)
    for backward in (False, True)
)

FAMILIES = frozenset(operator.family for operator in OPERATORS)

# PyTorch runs a 1D pool as the 2D one, so the two cannot be switched apart.
FAMILY_OF = {name: family for family in sorted(FAMILIES) for name in (family.replace("2d", "1d"), family)}
