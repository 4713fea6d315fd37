"""`fuse`, the forward that it gives a module, and the account of what it did."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.compiler import is_compiling

from .._core.sync_norm import is_shared
from .._runtime.watchers import eager, has_global_hooks, has_hooks, replace_forward
from ..spconv.tensor import SparseConvTensor
from .matching import Matcher
from .probing import hidden_branch
from .program import Guard, Program, Step
from .roles import APIS, LAYERS, UNKNOWN, Role
from .tracing import Kind, Trace

_Model = TypeVar("_Model", bound=nn.Module)

_LAYERS = tuple(kind for kind, known in LAYERS.items() if known.role is not Role.RELU)
_MOST_VARIANTS = 8  # of one forward: a module whose attributes keep changing is left alone after that


def fuse(model: _Model) -> _Model:
    """Makes `model` run each convolution as one step with the batch norm, residual add and ReLU that follow it.

    It serves models of the MinkowskiEngine and spconv APIs, and looks into containers and into the ``forward`` of
    their own blocks. Results change only by rounding: whatever cannot be proved runs as it did, and `explain_fusion`
    says why. The model keeps its modules, parameters and state dict. It can be trained, copied and saved, and it
    follows later changes to its weights, modes, attributes and hooks.

    Args:
        model: a module, in either mode. It is changed in place.

    Returns:
        `model`.

    Example:
        >>> from torch import nn
        >>> import geomops.sparsetensor as ME
        >>> layers = ME.MinkowskiConvolution(3, 8, 3, dimension=2), ME.MinkowskiBatchNorm(8), ME.MinkowskiReLU()
        >>> print(ME.explain_fusion(ME.fuse(nn.Sequential(*layers))))
        (model): fused 0, 1, 2
    """
    for _, module in _blocks(model):
        if "forward" not in vars(module):
            replace_forward(module, FusedForward(module))
    return model


def explain_fusion(model: nn.Module) -> str:
    """What `fuse` does to `model` as it is now: a line for each run that is fused, and for each thing that is left.

    A run that is listed still falls back to its own modules for a call that the kernels cannot serve, such as one
    under a tracer, or a residual on other coordinates.

    Args:
        model: a module, before or after `fuse`. It is not changed or run.
    """
    lines, parts = [], set[int]()
    for name, module in _blocks(model):
        if id(module) not in parts:
            lines += [f"{name or '(model)'}: {line}" for line in _account(module, parts)]
    return "\n".join(lines) or "nothing to fuse: our own blocks and SparseSequential do that by themselves"


def _blocks(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that call sparse layers, other than ours."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    for name, module in model.named_modules():
        forward = type(module).forward
        is_theirs = forward is nn.Sequential.forward or not str(forward.__module__).startswith(("geomops.", "torch."))
        if (
            is_theirs
            and not isinstance(module, _LAYERS)
            and any(isinstance(each, _LAYERS) for each in module.modules())
        ):
            yield name, module


def _runs_own_forward(module: nn.Module) -> bool:
    return not has_hooks(module) and isinstance(vars(module).get("forward"), FusedForward | None)


def _analyse(module: nn.Module, kinds: Sequence[Kind], names: Sequence[str]) -> tuple[Trace, Matcher | None]:
    """A trace and its runs, or None if the trace has a `reason` why it does not hold."""
    trace = Trace(module, kinds, names, _runs_own_forward)
    matcher = None if trace.reason else Matcher(trace)
    if matcher and matcher.chains:
        trace.reason = hidden_branch(trace)
    return trace, None if trace.reason else matcher


class _Variant(NamedTuple):
    """How to run a forward on arguments of these kinds and names, while the guards hold."""

    signature: tuple[Any, ...]
    guards: list[Guard]
    matrix_inputs: set[int]
    program: Program | None


class FusedForward:
    """A module's forward, traced at its first call. Pickles name this class, and hold only the module."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._variants: list[_Variant] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self._module,)

    @property
    def __wrapped__(self) -> Any:
        return MethodType(type(self._module).forward, self._module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and not has_global_hooks():
            inputs = (*args, *kwargs.values()) if kwargs else args
            if program := self._program_for(inputs, tuple(kwargs)):
                return program(*inputs)
        return type(self._module).forward(self._module, *args, **kwargs)

    def _program_for(self, inputs: tuple[Any, ...], names: tuple[str, ...]) -> Program | None:
        kinds: tuple[Kind, ...] = tuple(map(type, inputs))
        if bool in kinds:
            kinds = tuple(each if type(each) is bool else type(each) for each in inputs)
        for signature, guards, matrix_inputs, program in self._variants:
            if signature == (kinds, names):
                for question, answer in guards:
                    if question() is not answer:
                        break
                else:
                    has_other_rank = matrix_inputs and any(inputs[at]._features.dim() != 2 for at in matrix_inputs)
                    return None if has_other_rank else program
        if len(self._variants) >= _MOST_VARIANTS:
            return None
        self._add_variant(kinds, names)
        return self._program_for(inputs, names)

    @eager
    def _add_variant(self, kinds: tuple[Kind, ...], names: tuple[str, ...]) -> None:
        trace, matcher = _analyse(self._module, kinds, names)
        program = matcher.program() if matcher and matcher.chains else None
        self._variants.append(_Variant((kinds, names), trace.objects.guards(), trace.tape.matrix_inputs, program))


def _usual_kinds(module: nn.Module) -> list[type]:
    """A sparse tensor of the module's API, and something unknown for each other argument without a default."""
    kinds = (LAYERS.get(type(each), UNKNOWN).kind for each in module.modules())
    parameters = list(inspect.signature(type(module).forward).parameters.values())[2:]
    required = [each for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD]
    return [next((kind for kind in kinds if kind in APIS), SparseConvTensor), *[object] * len(required)]


def _account(module: nn.Module, parts: set[int]) -> Iterator[str]:
    """Adds to `parts` the modules whose calls it has covered."""
    if not isinstance(vars(module).get("forward"), FusedForward | None):
        yield "left, because its forward was replaced"
        return
    trace, matcher = _analyse(module, _usual_kinds(module), ())
    names = {id(each): name for name, each in module.named_modules()}

    def named(step: Step) -> str:
        return names.get(id(step.function)) or step.known.role.name.lower().partition("_")[0]

    for step in trace.tape.steps:
        if step.known is UNKNOWN and isinstance(step.function, tuple(LAYERS)):
            why = "is a subclass" if type(step.function) not in LAYERS else "has a hook, or holds something unusual"
            yield f"left {named(step)}, because it {why}"
    if matcher is None:
        yield f"left, because {trace.reason}"
        return
    parts.update(trace.followed_modules())
    for chain in matcher.chains:
        unusual = [names.get(id(link.norm)) for link in chain.links if link.norm and _is_unusual(link.norm)]
        operations = ", ".join(map(named, matcher.operations(chain)))
        yield f"left {operations}, because of the settings of {unusual[0]}" if unusual else f"fused {operations}"
    for number, obstacle in matcher.obstacles.items():
        yield f"did not join {named(trace.tape.steps[number])} to the layer before it, because {obstacle}"


def _is_unusual(norm: Any) -> bool:
    """Whether the kernels leave such a norm to torch."""
    has_state = norm.affine and norm.track_running_stats and not (norm.training and norm.momentum is None)
    return not has_state or is_shared(norm)
