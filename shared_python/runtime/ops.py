"""Turns native functions into PyTorch ops: the one road by which a call reaches a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.utils.flop_counter import register_flop_formula

from . import PACKAGE, watchers
from .batching import Fold, mapped
from .checks import require_same_device
from .watchers import is_intercepted, is_profiling

Gradients = tuple[Tensor | None, ...]
Kernel = Callable[..., Any]

# Exported programs name their ops, so this never changes.
_library = torch.library.Library(PACKAGE.replace(".", "_"), "FRAGMENT")
_traced_library = torch.library.Library(f"{_library.ns}_traced", "FRAGMENT")


_Derivative = TypeVar("_Derivative", bound=type)
_Kernel = TypeVar("_Kernel", bound=Kernel)


class Bundle(NamedTuple):
    """For an op whose callers, kernel and derivative take one object where its schema lists that object's parts. The
    object follows all arguments that are examined, or that a derivative gives a gradient."""

    spread: Kernel  # a call's arguments to the schema's
    gather: Kernel  # and back


def _node(run: Kernel, name: str, setup_context: Kernel, backward: Kernel) -> type[Function]:
    """`run`, as a node of the autograd graph."""

    def forward(ctx: Any, *args: Any) -> Any:
        output = run(*args)
        setup_context(ctx, args, output)
        return output

    return type(name, (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


class Op:
    """A registered op. Call it with all of its arguments, by position.

    The dispatcher's round trips through Python cost more than a small kernel, so a plain eager call goes straight to
    the kernel. Whatever could be watching gets the registered op.
    """

    def __init__(self, schema: str, kernel: Kernel, fake: Kernel, bundle: Bundle | None = None) -> None:
        name = schema[: schema.index("(")]
        _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        self._packet = getattr(getattr(torch.ops, _library.ns), name)
        self.registered = self._packet.default
        self._kernel, self._fake, self._bundle = kernel, fake, bundle
        self._arguments = watchers.schema_of(self.registered).arguments
        self._tensors = {i: each.name for i, each in enumerate(self._arguments) if "Tensor" in str(each.type)}
        self._examine(self._tensors)
        self._fold: Fold | None = None
        # How a call that needs a gradient is made: plainly, and from the dispatcher.
        self._record: Kernel | None = None
        self._record_dispatched: Kernel | None = None

        kernel = self._gathering(kernel)
        for key, function in (("CPU", kernel), ("CUDA", kernel), ("Autograd", self._autograd_kernel)):
            _library.impl(name, watchers.eager(self._with_defaults(function)), key)
        torch.library.register_fake(self.registered, self._with_defaults(self._fake_kernel), lib=_library)
        torch.library.register_vmap(self.registered, self._vmap_kernel, lib=_library)
        self._sizes = {i: kind for i, each in enumerate(self._arguments) if (kind := _AS_TENSORS.get(str(each.type)))}
        if self._sizes:
            self._traced = self._define_traced(name)

    def differentiate_with(self, derivative: _Derivative) -> _Derivative:
        """Decorates a class with the two functions that `torch.library.register_autograd` would take,
        ``setup_context`` and ``backward``. Without a derivative, no result of the op is differentiable."""
        kind: Any = derivative
        self._record = watchers.bare_apply(_node(self._kernel, kind.__name__, kind.setup_context, kind.backward))
        gather = self._gathering(lambda *args: args)
        dispatched = _node(
            lambda *args: watchers.pass_to_lower_levels(self.registered, *args),
            kind.__name__,
            lambda ctx, args, output: kind.setup_context(ctx, gather(*args), output),
            _padded(kind.backward, len(self._arguments)) if self._bundle else kind.backward,
        )
        self._record_dispatched = watchers.apply_at_each_level(dispatched)
        return derivative

    def differentiate_as(self, composite: _Kernel) -> _Kernel:
        """Decorates a function that gives the same results from differentiable ops, for calls that need a gradient."""
        self._record, self._record_dispatched = composite, self._gathering(composite)
        return composite

    def examine_only(self, *names: str) -> None:
        """Spares calls a look at the other tensors, which are structure that the package made itself."""
        self._examine([position for position, name in self._tensors.items() if name in names])

    def _examine(self, positions: Iterable[int]) -> None:
        first, *others = positions
        self._examined = itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))

    def batch_along(self, axis: int, *names: str) -> None:
        """Says that the entries along an axis of these arguments and of the results are independent, so that ``vmap``
        can join its batch to them and make one call."""
        self._fold = Fold(axis, frozenset(position for position, name in self._tensors.items() if name in names))

    def count_flops_with(self, formula: _Kernel) -> _Kernel:
        """Decorates a function of the arguments, with shapes in place of tensors, for `FlopCounterMode`."""
        register_flop_formula(self._packet)(lambda *args, out_shape: formula(*self._completed(args)))
        return formula

    def __call__(self, *args: Any) -> Any:
        if is_intercepted(args, self._examined) or is_profiling():
            return self._dispatch(*args)
        if self._record is not None and torch.is_grad_enabled():
            for tensor in self._examined(args):
                if tensor is not None and tensor.requires_grad:
                    return self._record(*args)
        return self._kernel(*args)

    def unintercepted(self, *args: Any) -> Any:
        """The call without a gradient, for fused code that has itself just asked `is_intercepted`."""
        return watchers.below_autograd(self._dispatch, *args) if is_profiling() else self._kernel(*args)

    def _gathering(self, function: Kernel) -> Kernel:
        """A function of a call's arguments, as one of the schema's."""
        bundle = self._bundle
        return function if bundle is None else lambda *args: function(*bundle.gather(*args))

    def _dispatch(self, *args: Any) -> Any:
        if self._bundle is not None:
            args = self._bundle.spread(*args)
        if self._sizes and not torch.compiler.is_compiling() and watchers.is_jit_tracing():
            return self._traced(*(_as_tensors(each) if i in self._sizes else each for i, each in enumerate(args)))
        return self.registered(*args)

    def _define_traced(self, name: str) -> Kernel:
        """`torch.jit.trace` hands out sizes as tensors, and would freeze any that became an int. So it gets a form of
        the op that takes its ints as tensors."""
        original = str(watchers.schema_of(self.registered))
        arguments = original[original.index("(") + 1 : original.index(") ->")].split(", ")
        for position, kind in self._sizes.items():
            arguments[position] = f"{kind} {self._arguments[position].name}"
        _traced_library.define(f"{name}({', '.join(arguments)}{original[original.index(') ->') :]}")

        def call(*args: Any) -> Any:
            return self.registered(*(_as_ints(each) if i in self._sizes else each for i, each in enumerate(args)))

        _traced_library.impl(name, call, "CompositeImplicitAutograd")
        return getattr(getattr(torch.ops, _traced_library.ns), name).default

    def _completed(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out the last arguments if they have their defaults."""
        return *args, *(each.default_value for each in self._arguments[len(args) :])

    def _with_defaults(self, function: Kernel) -> Kernel:
        return lambda *args: function(*self._completed(args))

    def _named_tensors(self, args: tuple[Any, ...]) -> list[tuple[Tensor, str]]:
        return [(args[i], name) for i, name in self._tensors.items() if args[i] is not None]

    def _autograd_kernel(self, *args: Any) -> Any:
        if self._record_dispatched is not None:
            tensors = [tensor for tensor, _ in self._named_tensors(args)]
            if watchers.in_forward_mode() and any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
                raise RuntimeError(f"{self.registered} has no forward-mode derivative; use reverse mode")
            if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
                return self._record_dispatched(*args)
        return watchers.below_autograd(self.registered, *args)

    def _fake_kernel(self, *args: Any) -> Any:
        first, *others = self._named_tensors(args)
        for other in others:
            require_same_device(*other, *first)
        return self._fake(*args)

    def _vmap_kernel(self, info: Any, axes: tuple[Any, ...], *args: Any) -> Any:
        batched = {i: axis for i, axis in enumerate(axes) if isinstance(axis, int)}
        return mapped(self.registered, self._completed(args), batched, info.batch_size, self._fold)


def _padded(backward: Kernel, count: int) -> Kernel:
    return lambda *args: (*backward(*args), *[None] * count)[:count]


_AS_TENSORS = {"int": "Tensor", "Optional[int]": "Tensor?", "List[int]": "Tensor[]"}


def _as_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_tensors(each) for each in value]
    is_ready = value is None or isinstance(value, Tensor)
    return value if is_ready else torch.scalar_tensor(value, dtype=torch.int64, device="cpu")


def _as_ints(value: Any) -> Any:
    return [int(each) for each in value] if isinstance(value, list) else None if value is None else int(value)


def op(schema: str, kernel: Kernel, bundle: Bundle | None = None) -> Callable[[Kernel], Op]:
    """Decorates a function that makes results of the right shapes, and replaces it with the op."""
    return lambda fake: Op(schema, kernel, fake, bundle)


def unknown_size(least: int = 0) -> Any:
    """For such a function: a size that depends on the data."""
    try:
        return torch.library.get_ctx().new_dynamic_size(min=least)
    except (AttributeError, RuntimeError) as error:
        message = (
            "the size of this result depends on the data, so tracing it needs symbolic shapes, and fake or meta "
            "tensors alone cannot give it"
        )
        # The compiler catches its own exception, and breaks its graph, so that one only gets our words.
        if type(error).__name__ == "DynamicOutputShapeException":
            error.args = (message,)
            raise
        raise RuntimeError(message) from error


def op_for_values(schema: str, kernel: Kernel) -> Op:
    """An op that is called only `outside_tools`, since even the kinds of its results depend on the data."""

    def refuse(*_: object) -> NoReturn:
        raise RuntimeError(f"{schema.partition('(')[0]} needs values, so tracing and fake tensors cannot follow it")

    return Op(schema, kernel, refuse)
