"""The public names and signatures are those in public_api/, so that a break shows.

After a deliberate change, `pytest tests_integration/test_public_api.py` with GEOMOPS_WRITE_API=1 rewrites the listings.
"""

import enum
import inspect
import os
from pathlib import Path

import pytest

LISTINGS = Path(__file__).with_name("public_api")
PACKAGES = sorted(file.parent.name for file in LISTINGS.parents[1].glob("packages/*/csrc"))
# Beside these, the constructor is listed, and everything without a leading underscore.
OPERATORS = ("add", "sub", "mul", "truediv", "pow")
SPECIAL = {f"__{form}{name}__" for name in OPERATORS for form in ("", "r", "i")} | {"__neg__", "__len__", "__call__"}


def text_of(value):
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if inspect.isclass(value):
        return value.__name__
    return repr(sorted(value) if isinstance(value, set | frozenset) else value)


class Verbatim(str):
    __repr__ = str.__str__


def signature_of(function):
    """Without annotations, whose text depends on the versions of Python and torch."""
    parameters = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else Verbatim(text_of(each.default))
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


def class_lines(name, kind):
    if issubclass(kind, enum.Enum):
        yield f"enum {name}"
        yield from (f"    {member} = {each.value}" for member, each in kind.__members__.items())
        return
    ours = [base for base in kind.__mro__ if base.__module__.startswith("geomops.")]
    members = {member for base in ours for member in vars(base)}
    theirs = next(base for base in kind.__mro__ if base not in ours)
    constructor = signature_of(kind.__init__) if "__init__" in members else ""
    yield f"class {name}{constructor}" + ("" if theirs is object else f": {theirs.__name__}")
    for member in sorted(each for each in members if not each.startswith("_") or each in SPECIAL):
        value = getattr(kind, member)
        if inspect.isroutine(value):
            yield f"    {member}{signature_of(value)}"
        else:
            yield f"    {member}" if inspect.isdatadescriptor(value) else f"    {member} = {text_of(value)}"


def lines_of(name, value):
    if inspect.isclass(value):
        return list(class_lines(name, value))
    return [f"def {name}{signature_of(value)}" if callable(value) else f"{name} = {text_of(value)}"]


@pytest.mark.parametrize("package", [*PACKAGES, "sparsetensor.spconv"])
def test_the_interface_is_the_listed_one(package, public_names):
    lines, first_names = [], {}
    for name, value in sorted(public_names(package).items(), key=lambda item: (item[0].count("."), item[0])):
        first = first_names.setdefault(id(value), name)
        lines += lines_of(name, value) if first == name else [f"{name} is {first}"]
    listing = LISTINGS / f"{package.rpartition('.')[2]}.txt"
    if os.environ.get("GEOMOPS_WRITE_API") == "1":
        listing.write_text("\n".join(lines) + "\n")
        pytest.skip("rewrote the listing")
    assert lines == listing.read_text().splitlines()
