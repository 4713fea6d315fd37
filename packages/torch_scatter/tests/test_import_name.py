"""The import name gives the functions of geomops.scatter, in the original's modules."""

import importlib
import pickle

import pytest
import torch

import geomops.scatter
import torch_scatter

FORMS = ["sum", "add", "mean", "min", "max"]
MODULES = {
    "scatter": ["scatter", "scatter_mul", *(f"scatter_{how}" for how in FORMS)],
    "segment_coo": ["segment_coo", "gather_coo", *(f"segment_{how}_coo" for how in FORMS)],
    "segment_csr": ["segment_csr", "gather_csr", *(f"segment_{how}_csr" for how in FORMS)],
    "composite": ["scatter_std", "scatter_logsumexp", "scatter_softmax", "scatter_log_softmax"],
    "composite.std": ["scatter_std"],
    "composite.logsumexp": ["scatter_logsumexp"],
    "composite.softmax": ["scatter_softmax", "scatter_log_softmax"],
    "utils": ["broadcast"],
}


@pytest.mark.parametrize("path", MODULES)
def test_every_module_has_its_functions(path):
    module = importlib.import_module(f"torch_scatter.{path}")
    assert set(module.__all__) == set(MODULES[path])
    assert all(getattr(module, name) is getattr(geomops.scatter, name) for name in MODULES[path])


def test_every_function_is_at_the_top_even_after_its_module_is_imported():
    for path in MODULES:
        exec(f"import torch_scatter.{path}")
    assert set(torch_scatter.__all__) == {name for names in MODULES.values() for name in names} - {"broadcast"}
    assert all(getattr(torch_scatter, name) is getattr(geomops.scatter, name) for name in torch_scatter.__all__)


def test_a_function_that_the_original_pickled_loads():
    assert pickle.loads(b"ctorch_scatter.scatter\nscatter_mean\n.") is geomops.scatter.scatter_mean


def test_only_this_name_has_the_originals_version():
    assert torch_scatter.__version__ == "2.1.2" != geomops.scatter.__version__


def test_the_originals_ops_could_be_loaded_beside_ours():
    assert not [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("torch_scatter::")]


def test_a_new_process_can_start_from_a_submodule(run_python):
    result = run_python("""
        from torch_scatter.segment_csr import gather_csr
        import sys, torch, torch_scatter
        index = torch.tensor([1, 1])
        assert torch_scatter.segment_coo(gather_csr(torch.tensor([4]), torch.tensor([0, 2])), index).tolist() == [0, 8]
        assert torch_scatter.utils.broadcast(index, torch.ones(2, 3), 0).shape == (2, 3)
        assert "torch._dynamo" not in sys.modules
    """)
    assert result.returncode == 0, result.stderr
