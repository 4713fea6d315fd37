"""Every public name has a docstring, with its arguments, and with shapes if it has anything to do with tensors."""

import doctest
import enum
import importlib
import inspect
import re

import pytest

PACKAGES = ["scatter", "graphconv", "correlation", "sparsetensor", "spc"]
SUBMODULES = ["sparsetensor.utils", "sparsetensor.MinkowskiFunctional", "sparsetensor.modules.resnet_block"]
SUBMODULES += [f"sparsetensor.spconv{name}" for name in ("", ".functional", ".tables", ".utils")]
SHAPE = re.compile(r"\[[^\]]+\]|with the shape of")
WITHOUT_TENSORS = {
    "CoordinateMapKey",
    "MinkowskiModuleBase",
    "MinkowskiNetwork",
    "clear_global_coordinate_manager",
    "explain_fusion",
    "fold_batch_norm",
    "fuse",
    "global_coordinate_manager",
    "is_cuda_available",
    "set_global_coordinate_manager",
    "set_gpu_allocator",
    "set_sparse_tensor_operation_mode",
    "sparse_tensor_operation_mode",
}


def public(name):
    module = importlib.import_module(f"geomops.{name}")
    return {each: getattr(module, each) for each in module.__all__}


def members(value):
    """The methods and properties that a class has from our own code, but for those that torch documents."""
    bases = value.__mro__ if inspect.isclass(value) and not issubclass(value, enum.Enum) else ()
    return {
        name: member
        for base in reversed(bases)
        if base.__module__.startswith("geomops")
        for name, member in vars(base).items()
        if not name.startswith("_") and name not in ("forward", "extra_repr")
        if inspect.isfunction(member) or isinstance(member, property | classmethod)
    }


def gives_shapes(value, others):
    """Whether the docstring, that of `forward`, or that of a name that it refers to has a shape."""
    text = f"{value.__doc__} {getattr(value, 'forward', value).__doc__}"
    rest = {name: other for name, other in others.items() if other is not value}
    return SHAPE.search(text) or any(gives_shapes(rest[name], rest) for name in rest if f"`{name}`" in text)


@pytest.mark.parametrize("module", [*PACKAGES, *SUBMODULES, *(f"{name}.reference" for name in PACKAGES)])
def test_every_name_and_member_has_a_docstring(module):
    names = public(module)
    names |= {f"{name}.{key}": member for name, value in names.items() for key, member in members(value).items()}
    assert [name for name, value in names.items() if not value.__doc__] == []


@pytest.mark.parametrize("module", PACKAGES + SUBMODULES)
def test_docstrings_give_shapes(module):
    names = {
        name: value
        for name, value in public(module).items()
        if not (name in WITHOUT_TENSORS or inspect.ismodule(value) or isinstance(value, enum.EnumMeta))
    }
    assert [name for name, value in names.items() if not gives_shapes(value, names)] == []


def gives_arguments(value, others):
    """Whether the docstring names each argument, or refers to torch's counterpart or to a name of ours that does."""
    text, rest = value.__doc__, {name: other for name, other in others.items() if other is not value}
    parameters = inspect.signature(value).parameters.values()
    wanted = {each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    return (
        wanted - {"name"} <= set(re.findall(r"\w+", text))  # any module of spconv takes a name, and only keeps it
        or re.search(r"`(torch\.)?nn\.", text)
        or any(gives_arguments(rest[name], rest) for name in rest if f"`{name}`" in text)
    )


@pytest.mark.parametrize("module", PACKAGES + SUBMODULES)
def test_docstrings_give_arguments(module):
    names = {
        name: value
        for name, value in public(module).items()
        if callable(value) and not isinstance(value, enum.EnumMeta)
    }
    assert [name for name, value in names.items() if not gives_arguments(value, names)] == []


@pytest.mark.parametrize("module", PACKAGES + SUBMODULES)
def test_every_example_in_the_reference_prints_what_it_shows(module):
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner(verbose=False)
    names = {name: value for name, value in public(module).items() if callable(value)}
    examples = [example for name, value in names.items() for example in finder.find(value, name)]
    assert [example.name for example in examples if runner.run(example).failed] == []
