"""The kernel for ATen's own operators, which autograd and every transform sit above."""

from typing import Any

import torch
from torch import Tensor

from flagpool._ops.offsets import to_indices
from flagpool._ops.operators import Form, Operator, Options
from flagpool._runtime import runner
from flagpool._runtime.native import replay
from flagpool._torch import composites, nodes
from flagpool._torch.overrides import Place
from flagpool._torch.state import STATE
from flagpool._torch.stock import safely


def leaf(operator: Operator, place: Place, keys: torch.DispatchKeySet, *args: Any, **outs: Tensor) -> Any:
    arguments = operator.named(args)
    # The backward of a forward that saved offsets stays on flagpool after the switch is off.
    has_offsets = operator.backward and operator.family.has_offsets and nodes.are_offsets(arguments["winners"])
    selection = STATE.selection if has_offsets else place.selection()
    if selection is None:
        return place.stock(keys, *args, **outs)
    form = replay.missed(place.name)
    request = composites.take_request() if form is None and not operator.backward else None
    form = Form.OFFSETS if has_offsets else request.form if request else form or Form.ATEN
    call = runner.call_of(operator._replace(form=form) if form else operator, arguments, selection.keep_layout)
    results: Any = runner.run(call, arguments, (*outs.values(),), place.name)
    if results is None:
        if has_offsets:
            spatial = call.input.shape[-operator.family.dims :]
            arguments["winners"] = to_indices(arguments["winners"], spatial, Options.among(arguments))
        results = safely(operator, lambda *args: place.stock(keys, *args, **outs), arguments, is_in_place=bool(outs))
    elif form == Form.VALUES:
        results = results, results  # the composite drops the second
    if request:
        request.answer(call, results[1])
    return results
