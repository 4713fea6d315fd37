"""Whatever is thrown at a public function, the result is right or the error is clear.

Each test spoils one argument at a time of a call from public_calls.py. A call that is still accepted must agree with
the package's reference, if there is one, and must not depend on the memory around its arguments. A GPU must agree with
the CPU on a seeded few of those. What the CPU refuses may be a device assertion there, which is for test_limits.py.
"""

import inspect
import re
import traceback
from pathlib import Path

import pytest
import torch

from geomops import sparsetensor as ME

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:coordinates .* floored", "ignore:Implicit dimension", "ignore:reduction"
)

CASES_ON_THE_GPU = 5
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
ERRORS = (ValueError, TypeError, IndexError, RuntimeError, MemoryError, AssertionError)  # `Spc` asserts, as Kaolin's
PLAIN_ENOUGH = (
    "can't allocate memory",
    "is not a valid RegionType",
    "invalid data type 'str'",
    "has no len()",
    "len() of a 0-d tensor",
    "with a bool tensor is not supported",
    "requires an integer input type",
)


def is_clear(error, call):
    """Whether the package worded the error, or Python or torch did and said what is wrong."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    worded = (
        last.line.startswith("raise ") or "_kernel(" in last.line or "native." in last.line or "= run(" in last.line
    )
    ours = "geomops" in Path(last.filename).parts and worded and "incompatible function arguments" not in str(error)
    return ours or call.is_torchs or isinstance(error, MemoryError) or any(each in str(error) for each in PLAIN_ENOUGH)


def surrounded(tensor, filler):
    """The same values, at an odd offset within memory that holds `filler`."""
    memory = torch.full([tensor.numel() + 130], filler, dtype=tensor.dtype, device=tensor.device)
    return memory[65:-65].view(tensor.shape).copy_(tensor)


def each_tensor(arguments, change):
    return {name: change(value) if torch.is_tensor(value) else value for name, value in arguments.items()}


def tensor_arguments(call):
    return [(name, value) for name, value in call.arguments.items() if torch.is_tensor(value)]


def agree(actual, expected, tolerance=1e-4):
    def close(one, other):
        one, other = (
            each.detach().cpu().to(torch.complex128 if each.is_complex() else torch.float64) for each in (one, other)
        )
        return one.shape == other.shape and torch.allclose(one, other, tolerance, tolerance, equal_nan=True)

    return len(actual) == len(expected) and all(map(close, actual, expected))


@pytest.fixture
def fault_of(public_call, tensors_in, bounded_memory):
    """What is wrong with the call when one argument has another value, or None."""
    call = public_call

    @bounded_memory()
    def fault(name, value, expected=None, tolerance=1e-4):
        arguments = {**call.arguments, name: value}
        try:
            result = tensors_in(call.function(**each_tensor(arguments, lambda each: surrounded(each, 0))))
        except ERRORS as error:
            return None if is_clear(error, call) else f"unclear {error!r}"
        if not agree(tensors_in(call.function(**each_tensor(arguments, lambda each: surrounded(each, 77)))), result):
            return "it read outside an argument"
        if expected is None and call.reference and result[0].dtype != torch.bool:
            wide = each_tensor(arguments, lambda each: each.double() if each.is_floating_point() else each.clone())
            expected = tensors_in(call.reference(**wide))
        if expected is not None and not agree(result, expected, tolerance):
            return f"wrong result {result}, expected {expected}"
        return None

    return fault


def require_none(faults):
    found = [f"{case}: {fault}"[:250] for case, fault in faults.items() if fault]
    assert not found, "\n".join(found)


def test_every_public_callable_is_here(public_calls, public_names):
    """Left out are those that take no tensor, and those of the next test."""
    untouched = {
        *("CoordinateMapKey", "MinkowskiModuleBase", "MinkowskiNetwork", "is_cuda_available", "set_gpu_allocator"),
        *("set_sparse_tensor_operation_mode", "sparse_tensor_operation_mode", "global_coordinate_manager"),
        *("set_global_coordinate_manager", "clear_global_coordinate_manager", "utils.kaiming_normal_"),
        *("fuse", "explain_fusion"),
    }
    missing = []
    for package in ("correlation", "graphconv", "scatter", "sparsetensor", "spc"):
        names = public_names(package)
        covered = {id(value) for name, value in names.items() if f"{package}.{name}" in public_calls}
        for name, value in names.items():
            is_enum = inspect.isclass(value) and hasattr(value, "__members__")
            is_torchs = hasattr(value, "MODULE") or name.startswith("MinkowskiFunctional.")
            if callable(value) and not (id(value) in covered or is_enum or is_torchs or name in untouched):
                missing.append(f"{package}.{name}")
    assert not missing


def test_layers_and_functions_that_are_torchs(public_names, device):
    """They refuse a plain tensor, and otherwise give torch's result or its error, whatever the features hold."""

    def outcome(function, *arguments):
        torch.manual_seed(0)
        try:
            result = function(*arguments)
        except ERRORS as error:
            return [torch.tensor(hash(str(error)))]
        return [getattr(result, "F", result)]

    features = torch.tensor([[torch.nan, 0.5, -1], [torch.inf, -torch.inf, 2]], device=device).t()
    x = ME.SparseTensor(features, torch.arange(6, dtype=torch.int32, device=device).view(3, 2))
    others = {"threshold": (0, 1), "prelu": (x.F[1],), "linear": (x.F,), "batch_norm": (x.F[1], x.F[1].abs())}
    for name, value in public_names("sparsetensor").items():
        short = name.rpartition(".")[2]
        if hasattr(value, "MODULE"):
            ours = value(*others["threshold"] if "Threshold" in name else ()).to(device)
            theirs, arguments = ours.module, ()
        elif name.startswith("MinkowskiFunctional."):
            ours, theirs, arguments = value, getattr(torch.nn.functional, short), others.get(short, ())
            if "target" in inspect.signature(ours).parameters:
                if device.type == "cuda":  # torch's losses assert there
                    continue
                arguments = (torch.ones_like(features),)
        else:
            continue
        assert agree(outcome(ours, x, *arguments), outcome(theirs, x.F, *arguments)), name
        with pytest.raises(TypeError, match="expected a SparseTensor"):
            ours(features, *arguments)


def reversed_axes(tensor):
    return tensor.permute(list(range(tensor.dim()))[::-1])


LAYOUTS = {
    "offset": lambda x: surrounded(x, 77),
    "spaced": lambda x: torch.stack([torch.full_like(x, 77), x], -1)[..., 1],
    "transposed": lambda x: reversed_axes(reversed_axes(x).contiguous()),
    "padded": lambda x: torch.cat([x, torch.full_like(x, 77)], -1)[..., : x.shape[-1]],
    "lazily negated": lambda x: torch.complex(x, -x).conj().imag if x.is_floating_point() else x,
}


def test_strides_change_nothing(public_call, device, tensors_in):
    def results(arguments):
        names = [name for name, each in tensor_arguments(public_call) if each.is_floating_point() and name != "out"]
        inputs = [arguments[name].requires_grad_() for name in names]
        outputs = tensors_in(public_call.function(**arguments))
        losses = [each.sin().sum() for each in outputs if each.requires_grad]
        gradients = torch.autograd.grad(losses, inputs, materialize_grads=True) if losses and inputs else ()
        return [*outputs, *gradients]

    # Each argument alone on the CPU, and all together on a GPU, where calls take longer.
    names = [name for name, _ in tensor_arguments(public_call)]
    expected, faults = results(public_call.on(device)), {}
    for chosen in [[name] for name in names] if device.type == "cpu" else [names]:
        for layout, change in LAYOUTS.items():
            arguments = public_call.on(device)
            arguments.update({name: change(arguments[name]) for name in chosen})
            faults[layout, str(chosen)] = not agree(results(arguments), expected)
    require_none(faults)


def reshaped(tensor):
    yield from (tensor[None], tensor[..., None], tensor[0], tensor.flatten()[0], tensor.flatten())
    for axis, size in enumerate(tensor.shape):
        yield from (tensor.narrow(axis, 0, length) for length in {0, 1, size - 1})
        yield torch.cat([tensor, tensor.narrow(axis, 0, 1)], axis)


def test_shapes(public_call, fault_of):
    cases = [(name, each) for name, value in tensor_arguments(public_call) for each in reshaped(value)]
    require_none({(name, tuple(each.shape)): fault_of(name, each) for name, each in cases})


def test_dtypes(public_call, fault_of, tensors_in):
    """Within its kind, a dtype that holds the same values gives the same result."""
    expected, faults = tensors_in(public_call.function(**public_call.on("cpu"))), {}
    for name, value in tensor_arguments(public_call):
        for dtype in [*FLOATS, *INTEGERS, torch.bool, torch.complex64]:
            cast = value.to(dtype)
            same = (
                (dtype in FLOATS) == value.is_floating_point()
                and not dtype.is_complex
                and torch.equal(cast.to(value.dtype), value)
            )
            faults[name, dtype] = fault_of(name, cast, expected if same else None, 0.05)
    require_none(faults)


def with_wild_entries(tensor):
    """Indices out of range, damaged bytes, NaN and infinities."""
    if tensor.is_floating_point():
        wild = [torch.nan, torch.inf, -torch.inf]
    else:
        held = torch.iinfo(torch.uint8 if tensor.dtype == torch.bool else tensor.dtype)
        wild = [
            each for each in (held.min, -2, -1, 0, int(tensor.max()) + 1, 200, held.max) if held.min <= each <= held.max
        ]
    for entry in wild:
        for place in {0, tensor.numel() - 1, *torch.randint(tensor.numel(), [2]).tolist()}:
            spoiled = tensor.flatten().clone()
            spoiled[place] = entry
            yield (place, entry), spoiled.view(tensor.shape)


def test_wild_entries(public_call, fault_of):
    cases = [(name, *each) for name, value in tensor_arguments(public_call) for each in with_wild_entries(value)]
    require_none({(name, what): fault_of(name, spoiled) for name, what, spoiled in cases})


def test_the_gpu_agrees_on_what_the_cpu_accepts(public_call, cuda, tensors_in, bounded_memory):
    cases, faults = [], {}
    for name, value in tensor_arguments(public_call):
        cases += [(name, each.shape, each) for each in reshaped(value)]
        cases += [(name, dtype, value.to(dtype)) for dtype in FLOATS + INTEGERS]
        if name != "weight":  # a GPU multiplies it by the zeros of absent neighbours, as limits.md says
            cases += [(name, *each) for each in with_wild_entries(value)]
    for number in torch.randperm(len(cases)).tolist():
        name, what, spoiled = cases[number]
        arguments = {**public_call.arguments, name: spoiled}
        try:
            with bounded_memory():
                expected = tensors_in(public_call.function(**public_call.on("cpu", arguments)))
        except ERRORS:
            continue
        result = tensors_in(public_call.function(**public_call.on(cuda, arguments)))
        # A split product makes NaN of an infinity.
        result, expected = (
            [each.where(each.isfinite(), torch.nan) if each.is_floating_point() else each for each in side]
            for side in (result, expected)
        )
        faults[name, what] = not agree(result, expected, 0.05) and f"the GPU gives {result}, the CPU {expected}"
        if len(faults) == CASES_ON_THE_GPU:
            break
    require_none(faults)


def test_other_types_and_settings(public_call, fault_of):
    faults = {}
    for name, value in public_call.arguments.items():
        if torch.is_tensor(value):
            others = [value.tolist(), 3, "text"]
        elif isinstance(value, list):
            others = [[], value[:-1], [*value, 1], [-1] * len(value), [0] * len(value), [torch.nan] * len(value)]
        else:
            others = [] if isinstance(value, bool) else [-3, -1, 0, 2**40, 1.5, "text"]
        faults.update({(name, str(other)[:20]): fault_of(name, other) for other in others})
    require_none(faults)


def test_mixed_devices(public_call, cuda, tensors_in):
    expected, faults = tensors_in(public_call.function(**public_call.on("cpu"))), {}
    for name, _ in tensor_arguments(public_call):
        arguments = public_call.on(cuda)
        arguments[name] = arguments[name].to("cpu" if arguments[name].is_cuda else cuda)
        try:
            faults[name] = not agree(tensors_in(public_call.function(**arguments)), expected)
        except ERRORS as error:
            faults[name] = not re.search("cpu|same device", str(error), re.IGNORECASE) and repr(error)
    require_none(faults)
