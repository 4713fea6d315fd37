"""Who may import whom, where torch's private names may stand, and that every public name can be inspected."""

import ast
import importlib.util
import inspect
import re
import typing
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = sorted(file.parent.name for file in ROOT.glob("packages/*/csrc"))
SPARSE = ROOT / "packages" / "sparsetensor" / "src" / "geomops" / "sparsetensor"
BELOW = {"_runtime", "engine", "_core"}
MAY_IMPORT = {
    "engine": {"_runtime"},
    "_core": {"_runtime", "engine"},
    "minkowski": BELOW,
    "spconv": BELOW,
    "fusion": {*BELOW, "MinkowskiFunctional", "minkowski", "modules", "spconv"},
}


def imported_by(file, package):
    """The full names of what a module of `package` imports."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{each.name}" for each in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    names = [
        name for file in (SPARSE / layer).glob("*.py") for name in imported_by(file, f"geomops.sparsetensor.{layer}")
    ]
    used = {name.split(".")[2] for name in names if name.startswith("geomops.")}
    assert layer in used or layer == "fusion"
    assert used <= MAY_IMPORT[layer] | {layer}


def sources():
    shared = [file for folder in ("runtime", "engine") for file in (ROOT / "shared_python" / folder).glob("*.py")]
    own = [file for file in ROOT.glob("packages/*/src/**/*.py") if file.resolve() == file]
    return shared + own


def test_one_file_imports_the_extension():
    importers = [file.name for file in sources() if re.search(r"import .*\b_native\b", file.read_text())]
    assert importers == ["native.py"]


def test_one_file_uses_the_private_names_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import .*\b_[a-zA-Z]|_(for|back)ward_\w*hooks")
    assert [file.name for file in sources() if private.search(file.read_text())] == ["watchers.py"]


def test_the_shared_headers_stand_alone():
    assert {each.name for each in (ROOT / "shared_cuda").iterdir()} - {"__pycache__"} == {"include", "tests"}


@pytest.mark.parametrize("package", [*PACKAGES, "sparsetensor.spconv"])
def test_source_signatures_and_hints(package, public_names):
    for name, value in public_names(package).items():
        if not callable(value):
            continue
        members = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else []
        members += [(key, each.fget) for key, each in vars(value).items() if isinstance(each, property)]
        ours = [each for key, each in members if getattr(each, "__module__", "").startswith("geomops.")]
        assert re.search(r"\b(def|class) ", inspect.getsource(value)), name
        for each in (value, *ours):
            inspect.signature(each)
            typing.get_type_hints(each)


@pytest.mark.parametrize("package", [*PACKAGES, "sparsetensor.spconv"])
def test_no_class_lives_in_a_private_module(package, public_names):
    """Its pickles would keep that module from ever moving."""
    classes = [value for value in public_names(package).values() if inspect.isclass(value)]
    assert [each for each in classes if "._" in each.__module__] == []
