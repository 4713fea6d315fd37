"""The import names give the objects of geomops.sparsetensor.spconv."""

import importlib
from pathlib import Path

import pytest

import cumm.tensorview
import spconv
import spconv.pytorch
from geomops.sparsetensor import spconv as ours

SUBMODULES = ["conv", "core", "functional", "modules", "ops", "pool", "tables", "utils"]


def test_every_name_is_the_same_object():
    imported = {}
    exec("from spconv.pytorch import *", imported)
    assert [name for name in ours.__all__ if imported[name] is not getattr(ours, name)] == SUBMODULES
    assert spconv.ConvAlgo is spconv.core.ConvAlgo is ours.ConvAlgo
    assert cumm.tensorview.from_numpy is ours.tensorview.from_numpy


@pytest.mark.parametrize("name", SUBMODULES)
def test_every_submodule_has_the_same_objects(name):
    module, own = getattr(spconv.pytorch, name), getattr(ours, name)
    assert importlib.import_module(f"spconv.pytorch.{name}") is module
    assert [each for each in own.__all__ if getattr(module, each) is not getattr(own, each)] == []


def test_what_openpcdet_does_on_import(run_python):
    result = run_python("""
        import sys
        import spconv
        assert spconv.__version__ == "2.3.8" and float(spconv.__version__[2:]) >= 2.2
        spconv.constants.SPCONV_USE_DIRECT_TABLE = False
        import spconv.constants as constants
        constants.SPCONV_ALLOW_TF32 = True
        from geomops.sparsetensor.spconv import constants as read
        assert (read.SPCONV_ALLOW_TF32, read.SPCONV_USE_DIRECT_TABLE) == (True, False)
        import spconv.pytorch as sp
        assert issubclass(sp.SubMConv3d, sp.conv.SparseConvolution)
        from spconv.utils import Point2VoxelCPU3d
        assert not hasattr(spconv.utils, "VoxelGenerator") and not hasattr(spconv.utils, "VoxelGeneratorV2")
        assert "torch._dynamo" not in sys.modules
    """)
    assert result.returncode == 0, result.stderr


def test_cumm_is_a_namespace_that_the_real_one_can_share():
    assert not Path(cumm.tensorview.__file__).with_name("__init__.py").exists()


def test_raw_pair_functions_say_that_they_are_left_out():
    with pytest.raises(AttributeError, match=r"get_indice_pairs is left out.*NeighbourTable"):
        spconv.pytorch.ops.get_indice_pairs()
