"""The import name gives the objects of geomops.sparsetensor."""

import importlib
import pickle

import pytest

import MinkowskiEngine as ME
from geomops import sparsetensor

SUBMODULES = ["utils", "modules", "modules.resnet_block", "MinkowskiFunctional", "MinkowskiOps", "MinkowskiPooling"]


def test_every_name_is_the_same_object():
    imported = {}
    exec("from MinkowskiEngine import *", imported)
    assert ME.__all__ == sparsetensor.__all__
    for name in sparsetensor.__all__:
        assert vars(ME)[name] is imported[name] is getattr(sparsetensor, name)


def test_only_this_name_has_the_originals_version():
    assert ME.__version__ == "0.5.4" != sparsetensor.__version__


@pytest.mark.parametrize("path", SUBMODULES)
def test_every_submodule_is_the_same_object(path):
    assert importlib.import_module(f"MinkowskiEngine.{path}") is importlib.import_module(f"geomops.sparsetensor.{path}")


def test_a_new_process_can_start_from_a_submodule_and_from_a_pickle(run_python):
    result = run_python(f"""
        from MinkowskiEngine.modules.resnet_block import BasicBlock
        import MinkowskiEngine.MinkowskiFunctional as MF
        import MinkowskiEngine as ME
        import pickle, sys
        assert isinstance(BasicBlock(2, 2, dimension=3).conv1, ME.MinkowskiConvolution) and MF.relu
        assert type(pickle.loads({pickle.dumps(ME.MinkowskiReLU())})) is ME.MinkowskiReLU
        assert "torch._dynamo" not in sys.modules
    """)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("statement", "error", "instead"),
    [
        ("ME.CoordsManager", AttributeError, "CoordinateManager"),
        ("ME.utils.summary", AttributeError, "print"),
        ("from MinkowskiEngine.modules.senet_block import SEBasicBlock", ImportError, "top level"),
        ("from MinkowskiEngine.MinkowskiSparseTensor import SparseTensor", ImportError, "top level"),
    ],
)
def test_what_is_left_out_says_what_to_use(statement, error, instead):
    with pytest.raises(error, match=f"left out.*{instead}"):
        exec(statement)


def test_other_names_are_simply_missing():
    assert not hasattr(ME, "misspelt")
    with pytest.raises(ImportError, match="cannot import name 'misspelt'"):
        exec("from MinkowskiEngine import misspelt")
    with pytest.raises(ModuleNotFoundError, match="No module named"):
        importlib.import_module("MinkowskiEngineBackend")
