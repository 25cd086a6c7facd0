"""Fused ATen ops as the steps that a kernel takes. Each has the op's own arguments, with 16-bit ones in f32.

PyTorch's decompositions serve for the rest. These are the common ops, where they are slow, and those where
they are missing or take other steps than kernels do.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

Tensor = Any
FUSED: dict[str, Callable[..., Any]] = {}


def _fused(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(steps: Callable[..., Any]) -> Callable[..., Any]:
        FUSED.update(dict.fromkeys(names, steps))
        return steps

    return register


def _blur(
    x: Tensor, size: Callable[[Tensor, Tensor], Tensor], other: Tensor, is_narrow: bool = False
) -> Tensor:
    """Adds an error that kernels make and these steps do not: a few roundings at size(x, other)."""
    return _get_current_dispatch_mode().steps.blur(x, size, other, is_narrow)


def _peak(x: Tensor, dim: Any) -> Tensor:
    return x.amax(dim, keepdim=True) if x.numel() else x.sum(dim, keepdim=True)


@_fused("_softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    """As exp(x - logsumexp(x)), a dominant element has the rounding of the logsumexp too."""
    peak = _peak(x, dim)
    weights = (x - peak).exp()
    total = _blur(weights.sum(dim, keepdim=True), lambda total, peak: total * peak, peak)
    if (mode := _get_current_dispatch_mode()).may_recompute:
        mode.peaks.setdefault((x.shape, dim), []).append(peak)
        # Flash attention's backward rounds the scores anew, and divides by the forward's total.
        total = mode.steps.rescore(total, weights, x, dim)
    return weights / total


@_fused("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return _softmax(x, dim).masked_fill(_peak(x, dim) == -math.inf, 0)


@_fused("_log_softmax")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    peak = _peak(x, dim)
    shifted = x - peak
    return shifted - _blur(shifted.exp().sum(dim, keepdim=True).log(), lambda _, peak: peak, peak)


@_fused("logsumexp")
def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    peak = _peak(x.real if x.is_complex() else x, dim).nan_to_num(0, 0, 0)
    total = (x - peak).exp().sum(dim, keepdim=keepdim)
    return total.log() + peak.view(total.shape)


@_fused("_softmax_backward_data")
def _softmax_backward(gradient: Tensor, y: Tensor, dim: int, input_dtype: Any) -> Tensor:
    """Attention takes the total from its output, so that its error does not cancel that of the gradient."""

    def typical(_: Tensor, gradient: Tensor) -> Tensor:
        squares = (gradient * gradient).nan_to_num(0, 0)
        return (squares.mean(dim, keepdim=True) + squares.mean()).sqrt()

    total = (gradient * y).sum(dim, keepdim=True)
    if peaks := _get_current_dispatch_mode().peaks.get((y.shape, dim)):
        # Nor has it the errors of weights from scores that were rounded anew, so no row sums to zero.
        spread = _squared((y * (gradient - total)).nan_to_num(0, 0, 0)).sum(dim, keepdim=True).sqrt()
        total = _blur(total, lambda _, size: size, spread * peaks.pop(), is_narrow=True)
    return y * (gradient - _blur(total, typical, gradient, is_narrow=True))


@_fused("_log_softmax_backward_data")
def _log_softmax_backward(gradient: Tensor, y: Tensor, dim: int, input_dtype: Any) -> Tensor:
    return gradient - y.exp() * gradient.sum(dim, keepdim=True)


def _squared(x: Tensor) -> Tensor:
    size = x.abs() if x.is_complex() else x
    return size * size


@_fused("var_mean")
def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    mean = x.mean(dim, keepdim=True)
    total = _squared(x - mean).sum(dim, keepdim=keepdim)
    count = x.numel() // max(mean.numel(), 1) - (1 if correction is None else correction)
    return total / max(count, 0), mean.view(total.shape)


@_fused("std_mean")
def _std_mean(*args: Any, **kwargs: Any) -> Any:
    variance, mean = _var_mean(*args, **kwargs)
    return variance.sqrt(), mean


FUSED["var"] = lambda *args, **kwargs: _var_mean(*args, **kwargs)[0]
FUSED["std"] = lambda *args, **kwargs: _std_mean(*args, **kwargs)[0]


@_fused("linalg_vector_norm")
def _norm(
    x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x = x if dtype is None else x.to(torch.promote_types(dtype, x.dtype))
    if order == 2:
        return _squared(x).sum(dim, keepdim).sqrt()
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dim or [], keepdim)
    if order == 0:
        return x.abs().sign().sum(dim, keepdim)
    return x.abs().pow(order).sum(dim, keepdim).pow(1 / order)


def _normalize(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the mean, the variance, and its reciprocal root."""
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    variance = (centred * centred).mean(dims, keepdim=True)
    scale = (variance + eps).rsqrt()
    return centred * scale, mean, variance, scale


def _affine(y: Tensor, weight: Tensor, bias: Tensor, shape: Any) -> Tensor:
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


def _by_channel(x: Tensor) -> list[int]:
    return [x.shape[1], *[1] * (x.dim() - 2)]


@_fused("native_layer_norm")
def _layer_norm(x: Tensor, shape: list[int], weight: Tensor, bias: Tensor, eps: float) -> Any:
    y, mean, _, scale = _normalize(x, list(range(-len(shape), 0)), eps)
    return _affine(y, weight, bias, shape).contiguous(), mean, scale


@_fused("native_group_norm")
def _group_norm(
    x: Tensor, weight: Tensor, bias: Tensor, n: int, c: int, hw: int, groups: int, eps: float
) -> Any:
    y, mean, _, scale = _normalize(x.reshape(n, groups, c // groups * hw), [2], eps)
    return _affine(y.reshape(x.shape), weight, bias, _by_channel(x)), mean.squeeze(2), scale.squeeze(2)


@_fused("gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * 0.5 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))).tanh())
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).erf())


@_fused("silu")
def _silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


@_fused("softplus")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    if beta != 1:
        return _softplus(x * beta, 1, threshold) / beta
    return torch.where(x > threshold, x, x.exp().log1p())


@_fused("mish")
def _mish(x: Tensor) -> Tensor:
    return x * _softplus(x).tanh()


@_fused("elu")
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@_fused("leaky_relu")
def _leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return torch.where(x > 0, x, x * slope)


@_fused("floor_divide")
def _floor_divide(a: Tensor, b: Tensor, *, rounding_mode: str = "floor") -> Tensor:
    return (a / b).floor() if rounding_mode == "floor" else (a / b).trunc()


def _blocks(scale: Tensor, x: Tensor) -> Tensor:
    """One scale per tensor, row, column or block, as one per element."""
    if scale.dim() != 2:
        return scale.reshape(())
    for axis in (0, 1):
        if 1 < scale.shape[axis] < x.shape[axis]:
            size = 2 ** math.ceil(math.log2(x.shape[axis] / scale.shape[axis]))
            scale = scale.repeat_interleave(size, axis).narrow(axis, 0, x.shape[axis])
    return scale


@_fused("_scaled_mm")
def _scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor = None, *_: Any
) -> Tensor:
    y = (a * _blocks(scale_a, a)) @ (b * _blocks(scale_b, b))
    return y if bias is None else y + bias
