"""The one place that decides whether any of torch's tools is watching a call, and that steps out of their sight.

torch has no public way to ask most of these questions, so every use of its private names is here too. Each has a
fallback, for a release that drops it, which is slower or refuses more but gives no wrong result.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import Function, forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import has_torch_function
from torch.torch_version import TorchVersion

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _private(path: str, fallback: Any) -> Any:
    """``"module:attribute.attribute"``, if this torch has it."""
    module, _, attributes = path.partition(":")
    try:
        return functools.reduce(getattr, attributes.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return fallback


def _always(*_: object) -> bool:
    return True


def _nothing(*_: object) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


# Who is watching

is_jit_tracing = _private("torch:_C._is_tracing", _private("torch.jit:is_tracing", _always))
is_profiling = _private("torch:_C._autograd._profiler_enabled", _always)
_is_transforming = _private("torch:_C._are_functorch_transforms_active", _always)
_is_wrapped = _private("torch:_C._dispatch_isTensorSubclassLike", _always)  # true under any dispatch mode, too
_is_lazy_zero = _private("torch:Tensor._is_zerotensor", _always)
_dispatch_modes = _private("torch:_C._len_torch_dispatch_stack", _always)
_has_function_modes = _private("torch:_C._is_torch_function_mode_enabled", _always)
# Whether a compiled function may be running. torch 2.6's exact answer loses a reference at each call, and then crashes.
_frame_compiler = functools.partial(sys.modules.__contains__, "torch._dynamo")
if TorchVersion(torch.__version__) >= "2.11":
    _frame_compiler = _private("torch:_C._dynamo.eval_frame.get_eval_frame_callback", _frame_compiler)
_marks_export = TorchVersion(torch.__version__) >= "2.8"
_forward_mode = vars(forward_ad)
_HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
_global_hooks = [_private(f"torch.nn.modules.module:_global_{name}", True) for name in _HOOKS]
_OWN_HOOKS = [f"_{name}" for name in _HOOKS]
_OWN_MODULES = "torch.nn.", "geomops."
_own_forwards: dict[type, Any] = {}  # those that `_has_own_forward` has passed
_knows_hooks = vars(nn.Module()).keys() >= set(_OWN_HOOKS)


def in_forward_mode() -> bool:
    return _forward_mode.get("_current_level", 0) >= 0


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. What is built then has no values until a replay, so no cache keeps it."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def checks_strides() -> bool:
    """Whether `torch.compile` is tracing, and so will check the strides of later inputs. Export uses the same tracer
    and checks none, and the public ``is_exporting`` of some releases cannot tell the two apart."""
    return _marks_export and is_dynamo_compiling() and not getattr(torch.compiler, "_is_exporting_flag", True)


def is_intercepted(tensors: Sequence[Any], pick: Callable[[Any], Sequence[Tensor | None]] | None = None) -> bool:
    """Whether a call on these tensors must go through the dispatcher to be right: under a compiler, tracer, transform
    or mode, or for a tensor whose memory does not hold its values. A profiler only looks on, and does not count.
    `pick` chooses the tensors among other arguments."""
    # Every call comes here. Of the compilers, only dynamo runs without a mode, which the tensors would show.
    if is_dynamo_compiling() or is_jit_tracing() or _is_transforming() or _forward_mode.get("_current_level", 0) >= 0:
        return True
    if has_torch_function(tensors := pick(tensors) if pick else tensors):
        return True
    for tensor in tensors:
        if tensor is not None and (_is_wrapped(tensor) or tensor.is_neg() or _is_lazy_zero(tensor)):
            return True
    return False


def needs_gradient(tensor: Tensor) -> bool:
    """A trace must come out the same in either grad mode, so there the answer is always yes."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or (not is_dynamo_compiling() and is_jit_tracing())


def may_need_gradient(tensor: Tensor) -> bool:
    """For a call whose backward cannot do without the answer. Under ``vmap`` a tensor does not show its need."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or is_intercepted((tensor,))


def is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Whether calling `module` does nothing but run the forward that torch or geomops gave `kind`, so that nobody would
    miss the call."""
    if type(module) is not kind or not _knows_hooks:
        return False
    own = module.__dict__
    if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return False
    return not own.get("forward") and (kind.forward is _own_forwards.get(kind) or _has_own_forward(kind))


def _has_own_forward(kind: type[nn.Module]) -> bool:
    # Programs replace a class's forward, to profile or export a model. A wrapper takes over all but the globals.
    forward: Any = kind.forward
    if is_own := type(forward) is FunctionType and forward.__globals__.get("__name__", "").startswith(_OWN_MODULES):
        _own_forwards[kind] = forward
    return is_own


def has_hooks(module: nn.Module) -> bool:
    return not _knows_hooks or any(map(module.__dict__.get, _OWN_HOOKS))


def stay_unhooked(modules: Sequence[nn.Module]) -> Callable[[], bool]:
    """A test of whether these modules still have no hook, and the classes and forwards that they have now. It makes no
    Python call for each."""
    kinds, dicts = list(map(type, modules)), list(map(vars, modules))
    owners, names = [each for each in dicts for _ in _HOOKS], _OWN_HOOKS * len(dicts)
    forward = ["forward"] * len(dicts)
    forwards, inherited = list(map(dict.get, dicts, forward)), list(map(getattr, kinds, forward))
    return lambda: (
        not any(map(dict.get, owners, names))
        and list(map(type, modules)) == kinds
        and list(map(dict.get, dicts, forward)) == forwards
        and list(map(getattr, kinds, forward)) == inherited
    )


# Whether there is a hook on all modules.
has_global_hooks: Callable[[], bool] = functools.partial(any, _global_hooks)


# Stepping out of sight

# The public form imports the whole compiler at once, which takes seconds.
_hide_from_compiler = _private("torch:_disable_dynamo", torch.compiler.disable)


def _hidden(function: Callable[..., Result], wrapper: Callable[..., Any]) -> Callable[..., Result]:
    """`function`, out of the compiler's sight, for `wrapper` to call while a compiled function is running."""

    def run(*args: Any, **kwargs: Any) -> Result:
        # All such wrappers share their code, which would otherwise be compiled again for each, to no purpose.
        _private("torch._dynamo.eval_frame:skip_code", _nothing)(wrapper.__code__)
        return function(*args, **kwargs)

    return _hide_from_compiler(run)


def eager(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, at a cost only while a compiled function is running."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # After a graph break, code runs as plain Python while the compiler waits for the next frame.
        if is_dynamo_compiling() or _frame_compiler():
            return hidden(*args, **kwargs)
        return function(*args, **kwargs)

    hidden = _hidden(function, call)
    return call


def outside_inference_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that makes tensors to keep: a later training step could not save inference tensors."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_compiling() or not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        with torch.inference_mode(False):
            return function(*args, **kwargs)

    return call


def outside_tools(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that reads coordinates, or builds from them what a cache will keep. It runs eagerly, outside
    inference mode, tracers and transforms, so that its results are ordinary tensors, which a trace holds as constants.
    A user's tensor must pass through `constant` first."""

    def step_outside(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _tracers_paused() if _has_tools() else _nothing(), torch.inference_mode(False):
            return function(*args, **kwargs)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_dynamo_compiling() or _frame_compiler():
            return hidden(*args, **kwargs)
        return (step_outside if _has_tools() or torch.is_inference_mode_enabled() else function)(*args, **kwargs)

    hidden = _hidden(step_outside, call)
    return call


def _has_tools() -> bool:
    return is_jit_tracing() or _is_transforming() or _dispatch_modes() or _has_function_modes()


def _proxy_mode() -> Any:
    return _private("torch.fx.experimental.proxy_tensor:get_proxy_mode", lambda: None)()


@contextlib.contextmanager
def _tracers_paused() -> Iterator[None]:
    """Modes that record no program, such as a counter of operations, go on seeing every op."""
    with contextlib.ExitStack() as stack:
        if is_jit_tracing():
            set_state = _private("torch:_C._set_tracing_state", _nothing)
            stack.callback(set_state, _private("torch:_C._get_tracing_state", _nothing)())
            set_state(None)
        if _is_transforming():
            clear = _private("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack", _nothing)
            stack.enter_context(clear())
        if _proxy_mode() or _private("torch._guards:active_fake_mode", _always)():
            stack.enter_context(_private("torch.utils._python_dispatch:_disable_current_modes", _nothing)())
            stack.enter_context(_private("torch:_C.DisableTorchFunction", _nothing)())
        yield


# Values that Python must know


def _reaches(start: Any, is_input: Callable[[Any], bool], sources: Callable[[Any], Any]) -> bool:
    """Whether a value in a graph is computed from one of the graph's inputs."""
    waiting, seen = [start], {start}
    while waiting:
        if is_input(value := waiting.pop()):
            return True
        waiting += (new := set(sources(value)) - seen)
        seen |= new
    return False


def _comes_from_a_traced_input(tensor: Tensor) -> bool:
    if is_jit_tracing():
        value_of = _private("torch:_C._get_value_trace", None)
        return value_of is None or _reaches(
            value_of(tensor.detach()),
            lambda value: value.node().kind() == "prim::Param" and isinstance(value.type(), torch.TensorType),
            lambda value: value.node().inputs(),
        )
    if mode := _proxy_mode():
        slot_of = _private("torch.fx.experimental.proxy_tensor:get_proxy_slot", None)
        if slot_of is None:
            return True
        slot = slot_of(tensor, mode.tracer, None)
        return slot is not None and _reaches(
            slot.proxy.node, lambda node: node.op == "placeholder", lambda node: node.all_input_nodes
        )
    return False


def _unwrapped(tensor: Tensor) -> Tensor | None:
    """The ordinary tensor that holds its values, or None if they are not known or not fixed."""
    functorch = _private("torch:_C._functorch", None)
    while functorch and functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            return None
        if functorch.is_functionaltensor(tensor):
            _private("torch:_sync", _nothing)(tensor)
        tensor = functorch.get_unwrapped(tensor)
    is_fake = _private("torch._subclasses.fake_tensor:is_fake", _always)
    return None if tensor.is_meta or is_fake(tensor) or _comes_from_a_traced_input(tensor) else tensor


def is_constant(tensor: Tensor) -> bool:
    """Whether a tensor has values now, and will have the same ones when a trace of this call is run."""
    return not is_intercepted((tensor,)) or (not is_compiling() and _unwrapped(tensor) is not None)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is a constant and belongs to no transform, so that what is built from it may be kept."""
    return not is_intercepted((tensor,)) or (not is_compiling() and _unwrapped(tensor) is tensor)


def constant(tensor: Tensor, name: str) -> Tensor:
    """A tensor whose values decide what Python does next, for use `outside_tools`. No trace could follow that."""
    return _checked_constant(tensor, name) if is_intercepted((tensor,)) else tensor


@eager
def _checked_constant(tensor: Tensor, name: str) -> Tensor:
    plain = _unwrapped(tensor)
    if plain is None:
        raise RuntimeError(
            f"the values of {name} are needed now, so tracing, export, vmap and fake or meta tensors cannot follow "
            "this call. Make it beforehand and keep its result, or use torch.compile, which runs it eagerly"
        )
    return plain


_to_list = outside_tools(Tensor.tolist)


def host_values(tensor: Tensor, name: str) -> Any:
    """``tensor.tolist()``, unless a trace would hold on to the values where it should not."""
    return _to_list(_checked_constant(tensor, name)) if is_intercepted((tensor,)) else tensor.tolist()


# What autograd kernels need

_below_autograd = _private("torch:_C._AutoDispatchBelowAutograd", None)
_OneLevelFunction = _private("torch.autograd.function:_SingleLevelFunction", Function)
_allow_one_level = _private("torch._functorch.utils:enable_single_level_autograd_function", _nothing)
_set_forward_mode = _private("torch.autograd.forward_ad:_set_fwd_grad_enabled", _nothing)


def below_autograd(op: Callable[..., Any], *args: Any) -> Any:
    """Calls a registered op, passing over its autograd kernel."""
    if _below_autograd:
        with _below_autograd():
            return op(*args)
    with torch.inference_mode():
        results = op(*args)
    return results.clone() if isinstance(results, Tensor) else tuple(each.clone() for each in results)


def bare_apply(function: type[Function]) -> Callable[..., Any]:
    """`Function.apply` without its Python wrapper, which costs as much as a launch and serves only `torch.func`."""
    return getattr(super(Function, function), "apply", function.apply)


def apply_at_each_level(function: type[Function]) -> Callable[..., Any]:
    """`bare_apply` for an op's autograd kernel, which `torch.func` enters once for each of its transforms."""
    methods = {"forward": staticmethod(function.forward), "backward": staticmethod(function.backward)}
    one_level: Any = type(function.__name__, (_OneLevelFunction,), methods)
    plain = bare_apply(function)

    def apply(*args: Any) -> Any:
        if not _is_transforming():
            return plain(*args)
        with _allow_one_level():
            return one_level.apply(*args)

    return apply


def pass_to_lower_levels(op: Callable[..., Any], *args: Any) -> Any:
    """Calls the op from such a Function's forward. Outer transforms must still be able to record it."""
    with torch.enable_grad(), _set_forward_mode(True):
        return below_autograd(op, *args)


def schema_of(op: Any) -> Any:
    return op._schema


# The rest


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Gives one module another forward. Its replicas on other GPUs keep the class's, since this one is bound to it."""
    vars(module).update(forward=forward, _replicate_for_data_parallel=functools.partial(replica_of, module))


def replica_of(module: nn.Module) -> nn.Module:
    """Pickles name this function."""
    replica = type(module)._replicate_for_data_parallel(module)
    del replica.forward, replica._replicate_for_data_parallel
    return replica


def is_reading_older_format() -> bool:
    """Whether ``torch.load`` is reading a file that is not a zip archive. It fills the tensors of those last."""
    return any(frame.f_code.co_name == "_legacy_load" for frame, _ in traceback.walk_stack(None))


# Ways to the memory of the current GPU that take half as long as the public ones, which the extension uses in place of
# any that is None: a tensor from (sizes, strides, dtype), an address from (bytes, stream), and that address's return.
cuda_allocators = (
    _private("torch:_C._dynamo.guards._empty_strided_cuda", None),
    _private("torch:_C._cuda_cudaCachingAllocator_raw_alloc", None),
    _private("torch:_C._cuda_cudaCachingAllocator_raw_delete", None),
)
# The number of the backward pass that is running, or -1.
running_backward_pass = _private("torch:_C._current_graph_task_id", lambda: -1)
register_pytree_node = _private("torch.utils._pytree:register_pytree_node", _nothing)


def _public_precision(*_: str) -> str:
    # Reading allow_tf32 raises once a user has set fp32_precision, which older releases lack.
    matmul = torch.backends.cuda.matmul
    if hasattr(torch.backends, "fp32_precision"):
        return matmul.fp32_precision
    return "tf32" if matmul.allow_tf32 else "ieee"


# The function behind the public attribute, which takes half as long as a launch to reach it.
_precision = _private("torch:_C._get_fp32_precision_getter", _public_precision)


def takes_tf32(input: Tensor) -> bool:
    """Whether the user allows matrix products of this tensor to round to TF32."""
    return input.dtype is torch.float32 and input.is_cuda and _precision("cuda", "matmul") == "tf32"
