"""The kernels for ATen's sixteen operators, which autograd and every transform sit above."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from flagpool import _internals
from flagpool._ops.operators import Operator
from flagpool._runtime import runner
from flagpool._torch.stock import safely


def leaf(operator: Operator, keep_layout: bool, stock: Callable[..., Any]) -> Callable[..., Any]:
    name = f"aten::{operator.name}"

    def kernel(*args: Any, **outs: Tensor) -> Any:
        with _internals.no_torch_function():  # a subclass has had its turn, and must not see our own reads
            done = runner.run(runner.call_of(operator, args, keep_layout), args, (*outs.values(),))
            if done is None:
                return safely(operator, stock, *args, **outs)
        results, executable = done
        if not outs:
            runner.remember(name, args, operator, executable)
        return results

    return kernel
