"""Lets `torch.jit.script` compile the public functions, and whatever calls them.

Each of them starts with ``if is_scripting(): return torch.ops.geomops_scatter_scripted.NAME(...)``, which is
all that is compiled. That op's kernel is the function itself, now running as Python. The rest of the function is still
parsed, so it may hold no syntax that TorchScript lacks, such as ``try``, a lambda or ``!r``.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.jit import is_scripting  # type: ignore[attr-defined]  # public, but missing from its stubs

__all__ = ["is_scripting", "scriptable"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Saved scripts name their ops, so this never changes.
_library = torch.library.Library("geomops_scatter_scripted", "FRAGMENT")

# The one optional tensor is `out`, which is written and returned.
_ARGUMENTS = {"Tensor | None": "Tensor(a!)?", "int | None": "int?"}
_RESULTS = {"Tensor": "Tensor(a!)", "tuple[Tensor, Tensor]": "(Tensor(a!), Tensor)"}


def scriptable(function: _Function) -> _Function:
    """Defines the op for a function, with the schema that its annotations give."""
    signature = inspect.signature(function)
    arguments = [
        f"{_ARGUMENTS.get(each.annotation, each.annotation)} {name}" for name, each in signature.parameters.items()
    ]
    result = _RESULTS[signature.return_annotation] if "out" in signature.parameters else signature.return_annotation
    _library.define(f"{function.__name__}({', '.join(arguments)}) -> {result}")
    _library.impl(function.__name__, function, "CompositeImplicitAutograd")
    return function
