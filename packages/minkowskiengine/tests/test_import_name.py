"""The import name gives the objects of geomops.sparsetensor, on every path that MinkowskiEngine has."""

import importlib
import inspect
import pickle
from pathlib import Path

import pytest

import MinkowskiEngine as ME
from geomops import sparsetensor

# Each of MinkowskiEngine's files, and a name that projects take from it.
FILES = {
    "MinkowskiBroadcast": "MinkowskiBroadcastAddition",
    "MinkowskiChannelwiseConvolution": "MinkowskiChannelwiseConvolution",
    "MinkowskiCommon": "MinkowskiModuleBase",
    "MinkowskiConvolution": "MinkowskiConvolutionBase",
    "MinkowskiCoordinateManager": "CoordinateManager",
    "MinkowskiDepthwiseConvolution": "MinkowskiDepthwiseConvolution",
    "MinkowskiFunctional": "_wrap_tensor",
    "MinkowskiInterpolation": "MinkowskiInterpolationFunction",
    "MinkowskiKernelGenerator": "KernelGenerator",
    "MinkowskiNetwork": "MinkowskiNetwork",
    "MinkowskiNonlinearity": "MinkowskiNonlinearityBase",
    "MinkowskiNormalization": "MinkowskiBatchNorm",
    "MinkowskiOps": "to_sparse",
    "MinkowskiPooling": "MinkowskiDirectMaxPoolingFunction",
    "MinkowskiPruning": "MinkowskiPruning",
    "MinkowskiSparseTensor": "_get_coordinate_map_key",
    "MinkowskiTensor": "COORDINATE_KEY_DIFFERENT_ERROR",
    "MinkowskiTensorField": "TensorField",
    "MinkowskiUnion": "MinkowskiUnion",
    "modules": "resnet_block",
    "modules.resnet_block": "BasicBlock",
    "sparse_matrix_functions": "spmm_average",
    "utils": "sparse_quantize",
    "utils.collation": "sparse_collate",
    "utils.coords": "get_coords_map",
    "utils.init": "_calculate_correct_fan",
    "utils.quantization": "quantize_label",
}
BARE = [path for path in FILES if path.startswith("Minkowski")]


def test_every_name_is_the_same_object():
    imported = {}
    exec("from MinkowskiEngine import *", imported)
    assert ME.__all__ == sparsetensor.__all__
    for name in sparsetensor.__all__:
        assert vars(ME)[name] is imported[name] is getattr(sparsetensor, name)


def test_only_this_name_has_the_originals_version():
    assert ME.__version__ == "0.5.4" != sparsetensor.__version__


@pytest.mark.parametrize(("path", "name"), FILES.items())
def test_every_file_is_a_module_that_hides_no_class(path, name):
    module, imported = importlib.import_module(f"MinkowskiEngine.{path}"), {}
    assert module is importlib.import_module(f"geomops.sparsetensor.{path}")
    exec(f"from MinkowskiEngine.{path} import *; from MinkowskiEngine.{path} import {name}", imported)
    assert all(imported[each] is getattr(module, each) for each in [name, *module.__all__])
    attribute = eval(f"ME.{path}")
    assert attribute is (getattr(module, path) if path in module.__all__ else module)
    assert inspect.isclass(attribute) == (path in module.__all__)


def test_a_file_has_the_names_that_it_imported_from_the_others():
    from MinkowskiEngine.MinkowskiConvolution import KernelGenerator, SparseTensor
    from MinkowskiEngine.MinkowskiOps import CoordinateMapKey

    assert (KernelGenerator, SparseTensor, CoordinateMapKey) == (
        ME.KernelGenerator,
        ME.SparseTensor,
        ME.CoordinateMapKey,
    )


def test_the_files_import_bare():
    for path in [*BARE, "sparse_matrix_functions"]:
        assert importlib.import_module(path) is importlib.import_module(f"MinkowskiEngine.{path}")
    folder = Path(ME.__file__).parents[1]
    assert all((folder / f"{path}.py").is_file() for path in BARE)


def test_a_new_process_can_start_from_a_bare_name_or_a_pickle(run_python):
    result = run_python(f"""
        from MinkowskiOps import to_sparse
        from MinkowskiEngine.modules.resnet_block import BasicBlock
        import MinkowskiEngine.MinkowskiFunctional as MF
        import MinkowskiEngine as ME
        import pickle, sys
        assert to_sparse is ME.to_sparse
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
        ("ME.MinkowskiCommon.convert_to_int_list", AttributeError, "lists of ints"),
        ("from MinkowskiEngine.modules.senet_block import SEBasicBlock", ImportError, "MinkowskiGlobalPooling"),
        ("from MinkowskiEngine.utils.gradcheck import gradcheck", ImportError, "torch.autograd.gradcheck"),
        ("import MinkowskiEngine.diagnostics", ImportError, "python -m geomops.sparsetensor"),
        ("import MinkowskiEngine.MinkowskiCoords", ImportError, "MinkowskiCoordinateManager"),
        ("import MinkowskiEngineBackend._C", ImportError, "top level"),
    ],
)
def test_what_is_left_out_says_what_to_use(statement, error, instead):
    with pytest.raises(error, match=f"left out.*{instead}"):
        exec(statement)


def test_other_names_are_simply_missing():
    assert not hasattr(ME, "misspelt")
    for name in ("misspelt", "CoordsManager"):  # Python drops the advice
        with pytest.raises(ImportError, match=f"cannot import name '{name}'"):
            exec(f"from MinkowskiEngine import {name}")
    with pytest.raises(ModuleNotFoundError, match=r"No module named .*top level"):
        importlib.import_module("MinkowskiEngine.misspelt")
