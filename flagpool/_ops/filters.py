"""Turns a convolution in which each output channel reads one input channel into a problem: a pool with weights.

Its windows lie over the larger tensor, which is the input, or the output if the convolution is transposed. So the
forward of a transposed convolution has transposed windows, as the input's gradient of a plain one has, and the other
way round. The output's channels are two axes: the input's channel, and which of that channel's filters.
"""

import math
from collections.abc import Sequence

from flagpool._ops.calls import ADDRESSABLE, TOO_LARGE, Call, Fallback, fits_int32, require
from flagpool._ops.layouts import FLOATS, Layout, is_dense
from flagpool._ops.operators import Form
from flagpool._problem.operands import Operand, operands
from flagpool._problem.problem import Axis, Problem, Strides, simplified
from flagpool._problem.reductions import FILTER, FILTER_GRAD, WEIGHT_GRADIENT
from flagpool._problem.strides import dense_strides, suggests_channels_last
from flagpool._problem.windows import Windows, fixed, untouched, whole


def describe(call: Call) -> tuple[Problem, tuple[Layout, ...]]:
    """Return the problem of the forward, or of one gradient, and the layout of its result."""
    assert call.weight
    windows, dtype = checked_windows(call), FLOATS[call.input.dtype]
    if call.operator.form == Form.WEIGHT_GRADIENT:
        return _weight_gradient(call, windows)
    is_backward, bias = call.operator.backward, call.bias
    result = _result(call, call.input.shape if is_backward else output_shape(call, windows))
    batch, channels, filters, *spatial = _axes(call, windows, call.source, result, call.weight, not is_backward)
    if is_backward and filters.windows.size > 1:  # the gradient of a channel sums those of its filters
        filters = filters._replace(windows=whole(filters.windows.size))
    has_transposed_windows = is_backward != bool(call.options.transposed)
    if has_transposed_windows:
        spatial = [_transposed(axis) for axis in spatial]
    axes = (batch, *spatial, channels, filters) if call.is_channels_last else (batch, channels, filters, *spatial)
    tensors = operands(
        src=Operand(dtype, call.source.aligned),
        dst=Operand(dtype),
        weights=Operand(dtype, aligned=False),
        bias=Operand(dtype, aligned=False) if bias else None,
    )
    return simplified(Problem(FILTER_GRAD if has_transposed_windows else FILTER, axes, tensors)), (result,)


def weight_gradient_operands(call: Call) -> tuple[Layout, Layout]:
    """Return the two tensors that a weight gradient reads: src, over which the windows lie, and dst."""
    assert call.grad_output
    return (call.grad_output, call.input) if call.options.transposed else (call.input, call.grad_output)


def _weight_gradient(call: Call, windows: Sequence[Windows]) -> tuple[Problem, tuple[Layout, ...]]:
    """Return the problem of the weight's gradient, and the layout of its result."""
    assert call.weight
    is_transposed, dtype = bool(call.options.transposed), FLOATS[call.input.dtype]
    src, dst = weight_gradient_operands(call)
    # cuDNN lays this result out like the input, after making that channels-last. One channel can be so already.
    passes_for_contiguous = is_transposed and is_dense(call.input, 1) and not _suggests_channels_last(call.input)
    is_contiguous = passes_for_contiguous and call.input.device.type == "cuda"
    result = _result(call._replace(is_channels_last=False) if is_contiguous else call, call.weight.shape)
    batch, channels, filters, *spatial = _axes(call, windows, src, dst, result, not is_transposed)
    tensors = operands(
        src=Operand(dtype, src.aligned), dst=Operand(dtype, dst.aligned), weights=Operand(dtype, aligned=False)
    )
    return simplified(Problem(WEIGHT_GRADIENT, (channels, filters, batch, *spatial), tensors)), (result,)


def _result(call: Call, shape: Sequence[int]) -> Layout:
    """Return the layout that ATen gives a result of this shape."""
    strides = dense_strides(shape, 1 if call.is_channels_last else None)
    return Layout(tuple(shape), strides, call.input.dtype, call.input.device)


def _axes(
    call: Call, windows: Sequence[Windows], src: Layout, dst: Layout, weight: Layout, src_is_the_input: bool
) -> list[Axis]:
    """Return the axes of the batch, the channels, their filters, and the windows. Only the output has filters."""
    count, bias = multiplier(call), call.bias.strides[0] if call.bias else 0
    if call.options.transposed:
        by_channel, by_filter = weight.strides[:2]
    else:
        by_channel, by_filter = count * weight.strides[0], weight.strides[0]
    if src_is_the_input:
        channels, filters = Strides(src.strides[1], count * dst.strides[1]), Strides(dst=dst.strides[1])
    else:
        channels, filters = Strides(count * src.strides[1], dst.strides[1]), Strides(src=src.strides[1])
    axes = [
        Axis(untouched(src.shape[0]), Strides(src.strides[0], dst.strides[0])),
        Axis(untouched(call.input.shape[1]), channels._replace(weights=by_channel, bias=count * bias)),
        Axis(untouched(count), filters._replace(weights=by_filter, bias=bias)),
    ]
    for dim, w in enumerate(windows, 2):
        axes.append(
            Axis(w, Strides(src.strides[dim], dst.strides[dim], weights=weight.strides[dim] if w.side > 1 else 0))
        )
    return axes


def _transposed(axis: Axis) -> Axis:
    """Return a spatial axis with its windows transposed. Those meet the taps from the last to the first."""
    strides, last = axis.strides, (axis.windows.side - 1) * axis.strides.weights
    return Axis(axis.windows.transposed(), strides._replace(weights=-strides.weights), first_weight=last)


def multiplier(call: Call) -> int:
    """Return the number of filters for each channel of the input."""
    assert call.weight
    return call.weight.shape[1] if call.options.transposed else call.weight.shape[0] // call.input.shape[1]


def output_shape(call: Call, windows: Sequence[Windows]) -> tuple[int, ...]:
    """Return the shape of the forward's output."""
    spatial = [w.source if call.options.transposed else w.size for w in windows]
    return call.input.shape[0], call.input.shape[1] * multiplier(call), *spatial


def may_be_channels_last(call: Call) -> bool:
    """Return whether the input or the weight suggests channels-last to ATen. If neither does, no result is."""
    assert call.weight
    keeps_its_strides = len(call.input.shape) > 3 or is_dense(call.input, None)  # ATen makes a 1D input contiguous
    return (keeps_its_strides and _suggests_channels_last(call.input)) or _suggests_channels_last(call.weight)


def _suggests_channels_last(tensor: Layout) -> bool:
    """Return whether a tensor suggests channels-last to ATen's convolution, which gives a 1D one a height of 1."""
    if len(tensor.shape) > 3:
        return suggests_channels_last(tensor.shape, tensor.strides)
    (n, c, w), (sn, sc, sw) = tensor.shape, tensor.strides
    return suggests_channels_last((n, c, 1, w), (sn, sc, w * sw, sw))


def checked_windows(call: Call) -> Sequence[Windows]:
    """Return the windows over the larger tensor along each spatial axis. Raise Fallback if we cannot run the call."""
    assert call.weight
    _check_tensors(call, call.weight)
    dims, is_transposed = call.operator.family.dims, bool(call.options.transposed)
    require(len(call.options.stride) > 0)
    options = call.options._replace(kernel_size=call.weight.shape[2:]).spelled_out(dims)
    extras = tuple(options.output_padding) * (dims if len(options.output_padding) == 1 else 1)
    lists = options.kernel_size, options.stride, options.padding, options.dilation, extras
    require(all(len(values) == dims for values in lists))
    windows = []
    for size, k, s, p, d, extra in zip(call.input.shape[2:], *lists, strict=True):
        require(s > 0 and d > 0 and p >= 0)
        if not fits_int32(s, p, k * d):
            raise Fallback("a stride, padding or dilation beyond 32 bits")
        if is_transposed:
            source = (size - 1) * s - 2 * p + d * (k - 1) + 1 + extra
            require(source >= 0 and extra >= 0 and (extra < s or extra < d))
            if source == 0:
                raise Fallback("an empty tensor")
            # An output padding of a stride or more must not add a window.
            windows.append(fixed(source, k, s, p, d, ceil_mode=False)._replace(size=size))
        else:
            windows.append(fixed(size, k, s, p, d, ceil_mode=False))
            require(windows[-1].size > 0 and extra >= 0)
            require(extra == 0 or not call.operator.backward)  # only ATen's forward ignores it
    shape = output_shape(call, windows)
    require(call.grad_output is None or call.grad_output.shape == shape)
    require(call.bias is None or call.bias.shape == shape[1:2])
    if math.prod(shape) >= ADDRESSABLE:
        raise Fallback(TOO_LARGE)
    if all(w.is_untouched for w in windows):
        raise Fallback("a window of one element")
    return windows


def _check_tensors(call: Call, weight: Layout) -> None:
    """Raise Fallback unless the dtypes, devices and channels are those of a depthwise convolution of floats."""
    image = call.input
    if image.dtype not in FLOATS:
        raise Fallback(f"dtype {image.dtype}")
    others = [tensor for tensor in (weight, call.bias, call.grad_output) if tensor]
    require(all((tensor.dtype, tensor.device) == (image.dtype, image.device) for tensor in others))
    require(len(image.shape) == call.operator.family.dims + 2 and image.shape[1] == call.options.groups)
    if 0 in image.shape or 0 in weight.shape:
        raise Fallback("an empty tensor")
    if call.options.transposed:
        require(weight.shape[0] == image.shape[1])
    else:
        require(weight.shape[1] == 1 and weight.shape[0] % image.shape[1] == 0)
