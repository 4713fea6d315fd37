"""What lets the files of every earlier release open."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from . import DISTRIBUTION, PACKAGE
from .watchers import is_reading_older_format


def require_format(value: object, found: object, expected: int) -> None:
    """Refuses the pickled state of `value` unless its format version is the one expected."""
    if found != expected:
        raise ValueError(
            f"this {type(value).__name__} was saved in format version {found}, expected {expected}: "
            f"upgrade {DISTRIBUTION}"
        )


def rebuild(value: Any, initialise: Callable[..., None], *args: Any) -> None:
    """Calls ``initialise(value, *args)`` for `__setstate__`: now or, if the tensors are still unread, on first use."""
    if not is_reading_older_format():
        return initialise(value, *args)
    kind = type(value)

    def wake(self: Any, name: str) -> Any:
        self.__class__ = kind
        initialise(self, *args)
        return getattr(self, name)

    value.__class__ = type(kind.__name__, (kind,), {"__slots__": (), "__getattribute__": wake})


def keep_stored_names(
    public: Mapping[str, Any], *, plain: Iterable[type] = (), moved: Mapping[str, str] | None = None
) -> None:
    """A pickle names each class and function by its module, and some files use names that have changed since.

    Args:
        public: the package's namespace. Version 0.1 stored each class under the package's own name, and
            ``torch.load`` with ``weights_only=True`` goes by the stored name alone.
        plain: the classes whose pickles hold only tensors and plain values, which it may always read.
        moved: modules of version 0.1, and where their contents are now.
    """
    classes = [(public[name], f"{PACKAGE}.{name}") for name in public["__all__"] if isinstance(public[name], type)]
    torch.serialization.add_safe_globals([*classes, *plain])
    for old, new in (moved or {}).items():
        sys.modules[f"{PACKAGE}.{old}"] = sys.modules[f"{PACKAGE}.{new}"]
