"""Turns native functions into PyTorch ops. Each package ships its own copy of this file, as ``_runtime``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

FLOATING = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_FunctionType = TypeVar("_FunctionType", bound=type[Function])


def _always(*_: object) -> bool:
    return True


# These are private to torch. If a release drops one, every call takes the dispatcher, which is only slower.
_is_wrapped = getattr(torch._C, "_dispatch_isTensorSubclassLike", _always)
_is_tracing = getattr(torch._C, "_is_tracing", _always)
_is_transforming = getattr(torch._C, "_are_functorch_transforms_active", _always)
_is_profiling = getattr(torch._C._autograd, "_profiler_enabled", _always)
_is_lazy_zero = getattr(Tensor, "_is_zerotensor", _always)
# The public form imports the whole compiler at once.
_hide_from_dynamo = getattr(torch, "_disable_dynamo", torch.compiler.disable)


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a torch.Tensor")


def require_dtype(tensor: Tensor, name: str, allowed: tuple[torch.dtype, ...]) -> None:
    require_tensor(tensor, name)
    if tensor.dtype not in allowed:
        raise ValueError(f"{name} is {tensor.dtype}, expected {' or '.join([str(each) for each in allowed])}")


def require_integer(value: object, name: str) -> None:
    if not isinstance(value, int) and not hasattr(value, "__index__"):
        raise TypeError(f"{name} is a {type(value).__name__}, expected an int")


def require_device(device: object) -> None:
    if not isinstance(device, torch.device | str | int):
        raise TypeError(f"device is {device!r}, expected a device")


def require_same_device(tensor: Tensor, name: str, other: Tensor, other_name: str) -> None:
    if tensor.device != other.device:
        raise RuntimeError(f"{name} is on {tensor.device}, expected the same device as {other_name}, {other.device}")


def _public_precision(*_: str) -> str:
    # Reading allow_tf32 raises once a user has set fp32_precision, which older releases lack.
    matmul = torch.backends.cuda.matmul
    if hasattr(torch.backends, "fp32_precision"):
        return matmul.fp32_precision
    return "tf32" if matmul.allow_tf32 else "ieee"


# The function behind the public attribute, which takes half as long as a launch to reach it.
_precision = getattr(torch._C, "_get_fp32_precision_getter", _public_precision)


def takes_tf32(input: Tensor) -> bool:
    """Whether the user allows matrix products of this tensor to round to TF32."""
    return input.dtype is torch.float32 and input.is_cuda and _precision("cuda", "matmul") == "tf32"


def _in_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


class Op:
    """A registered op. Call it with all of its arguments, by position.

    The dispatcher's round trips through Python cost more than a small kernel, so a plain eager call goes straight
    to the kernel. Whatever could be watching (a compiler, tracer, profiler, mode or tensor subclass) gets the
    registered op.
    """

    def __init__(
        self, library: torch.library.Library, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]
    ) -> None:
        name = schema[: schema.index("(")]
        library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        self.registered = getattr(getattr(torch.ops, library.ns), name).default
        self._kernel, self._fake = kernel, fake
        self._function: type[Function] | None = None
        arguments = self.registered._schema.arguments
        self._tensors = {i: each.name for i, each in enumerate(arguments) if "Tensor" in str(each.type)}
        self._examined = tuple(self._tensors)
        for key, function in (("CPU", kernel), ("CUDA", kernel), ("Autograd", self._autograd_kernel)):
            library.impl(name, _hide_from_dynamo(lambda *args, call=function: call(*args)), key)
        torch.library.register_fake(self.registered, self._fake_kernel, lib=library)

    def differentiate_with(self, function: _FunctionType) -> _FunctionType:
        """Decorates the op's ``autograd.Function``, whose forward calls the op again, or `rerun`. Without one, no
        result of the op is differentiable."""
        self._function = function
        # A twin for plain calls, so that a context's class tells which way its call came.
        twin: Any = type(function.__name__, (function,), {})
        self._plain_context = getattr(twin, "_backward_cls", None)
        # Function.apply is a Python wrapper that serves torch.func, and costs as much as a launch.
        self._apply_plainly = super(Function, twin).apply  # type: ignore[misc]
        return function

    def examine_only(self, *names: str) -> None:
        """Spares calls a look at the other tensors, which are structure that the package made itself."""
        self._examined = tuple(position for position, name in self._tensors.items() if name in names)

    def rerun(self, ctx: Any, *args: Any) -> Any:
        """Calls the op from its Function's forward, without asking again whether anything is watching."""
        return self._kernel(*args) if type(ctx) is self._plain_context else self.registered(*args)

    def goes_back_plainly(self, ctx: Any, grad: Tensor) -> bool:
        """Whether a backward pass may call kernels itself: its forward was plain, and nothing has begun to watch."""
        if type(ctx) is not self._plain_context or type(grad) is not Tensor or torch.is_grad_enabled():
            return False
        return not (is_compiling() or _in_forward_mode() or _is_wrapped(grad) or grad.is_neg() or _is_lazy_zero(grad))

    def __call__(self, *args: Any) -> Any:
        if is_compiling() or has_torch_function(args) or _is_tracing() or _is_profiling() or _in_forward_mode():
            return self.registered(*args)
        requires_grad = False
        for position in self._examined:
            tensor = args[position]
            if tensor is None:
                continue
            if _is_wrapped(tensor) or tensor.is_neg() or _is_lazy_zero(tensor):
                return self.registered(*args)
            requires_grad |= tensor.requires_grad
        if requires_grad and self._function is not None and torch.is_grad_enabled():
            return self._function.apply(*args) if _is_transforming() else self._apply_plainly(*args)
        return self._kernel(*args)

    def _named_tensors(self, args: tuple[Any, ...]) -> list[tuple[Tensor, str]]:
        return [(args[i], name) for i, name in self._tensors.items() if args[i] is not None]

    def _autograd_kernel(self, *args: Any) -> Any:
        if self._function is not None:
            tensors = [tensor for tensor, _ in self._named_tensors(args)]
            if _in_forward_mode() and any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
                raise RuntimeError(f"{self.registered} has no forward-mode derivative; use reverse mode")
            if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
                return self._function.apply(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return self.registered(*args)

    def _fake_kernel(self, *args: Any) -> Any:
        first, *others = self._named_tensors(args)
        for other in others:
            require_same_device(*other, *first)
        return self._fake(*args)


class Library:
    """The ops of one package, registered as ``torch.ops.<namespace>``."""

    def __init__(self, namespace: str) -> None:
        self._library = torch.library.Library(namespace, "FRAGMENT")

    def op(self, schema: str, kernel: Callable[..., Any]) -> Callable[[Callable[..., Any]], Op]:
        """Decorates a function that makes results of the right shapes, and replaces it with the op."""
        return lambda fake: Op(self._library, schema, kernel, fake)
