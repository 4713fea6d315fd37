"""Initial values for kernels."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .errors import AssertedValueError


def calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """``K * in`` and ``K * out`` for a kernel ``[K, in, out]``. A matrix is read as torch does, as ``[out, in]``."""
    if tensor.dim() not in (2, 3):
        raise AssertedValueError(f"tensor has shape {list(tensor.shape)}, expected [K, in, out] or a matrix")
    first, second, *last = tensor.shape
    return (first * second, first * last[0]) if last else (second, first)


def calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    """The fan of a kernel ``[K, in, out]`` that `mode` names: ``"fan_in"`` or ``"fan_out"``."""
    fans = dict(zip(("fan_in", "fan_out"), calculate_fan_in_and_fan_out(tensor), strict=True))
    if mode.lower() not in fans:
        raise AssertedValueError(f"mode is {mode!r}, expected 'fan_in' or 'fan_out'")
    return fans[mode.lower()]


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: Any = "fan_in", nonlinearity: Any = "leaky_relu") -> Tensor:
    """`torch.nn.init.kaiming_normal_`, except that a kernel ``[K, in, out]`` has fans ``K * in`` and ``K * out``.

    Args:
        tensor: the kernel to fill, which is returned. Any other shape is read as torch reads it.
        a: the negative slope of a leaky ReLU.
        mode: ``"fan_in"`` keeps the variance going forward, and ``"fan_out"`` going backward.
        nonlinearity: the name of the function that follows, for `torch.nn.init.calculate_gain`.
    """
    if tensor.dim() != 3:
        return nn.init.kaiming_normal_(tensor, a, mode, nonlinearity)
    fan = calculate_correct_fan(tensor, mode)
    return nn.init.normal_(tensor, 0, nn.init.calculate_gain(nonlinearity, a) / max(fan, 1) ** 0.5)
