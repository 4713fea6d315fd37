"""What users stored with an earlier release opens, and gives what it gave then. See stored/write.py."""

import functools
import importlib
import io
import pickle
import runpy
from pathlib import Path

import pytest
import torch

from geomops import graphconv, scatter, spc
from geomops import sparsetensor as ME

STORED = Path(__file__).with_name("stored")
RECIPES = runpy.run_path(str(STORED / "write.py"))


@pytest.fixture(scope="module", params=sorted(file.parent.name for file in STORED.glob("*/results.pt")))
def release(request):
    return STORED / request.param


@pytest.fixture(scope="module")
def stored(release):
    model, objects, plain = (
        torch.load(release / f"{name}.pt", weights_only=False) for name in ("model", "objects", "plain")
    )
    return {"whole model": model, **objects, **plain}


@pytest.fixture(scope="module")
def results(release):
    return torch.load(release / "results.pt")


@pytest.mark.parametrize("name", RECIPES["USES"])
def test_an_object_gives_what_it_gave(name, stored, results):
    with torch.no_grad():
        torch.testing.assert_close(RECIPES["USES"][name][1](stored[name]), results[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", RECIPES["USES"])
def test_an_object_in_torchs_older_format_gives_the_same(name, inference, stored, results):
    value = stored[name]
    for _ in range(2):  # the second saves one that was never used
        torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=False)
        with torch.inference_mode(inference):
            value = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with torch.inference_mode(inference), torch.no_grad():
        torch.testing.assert_close(RECIPES["USES"][name][1](value), results[name], rtol=1e-4, atol=1e-5)
    assert type(value) is type(stored[name])


def test_a_whole_model_trains_and_is_saved_again(release):
    model = pickle.loads(pickle.dumps(torch.load(release / "model.pt", weights_only=False))).train()
    RECIPES["use_model"](model).sum().backward()
    assert all(each.grad is not None for each in model.parameters())
    assert model[1].bn.num_batches_tracked == 1


def test_plain_objects_load_with_weights_only(release):
    with torch.serialization.safe_globals([scatter.Groups, graphconv.Adjacency, ME.NeighbourTable, spc.NeighbourTable]):
        assert list(torch.load(release / "plain.pt", weights_only=True)) == RECIPES["PLAIN"]


def test_every_class_and_function_is_found_by_its_stored_name(release):
    names = pickle.loads((release / "names.pickle").read_bytes())
    assert len(names) > 200
    for name, value in names.items():
        package, *path = name.split(".")
        assert value is functools.reduce(getattr, path, importlib.import_module(f"geomops.{package}"))


def test_a_new_process_needs_no_import_to_open_them(release, run_python):
    result = run_python(f"import pickle; pickle.load(open({str(release / 'names.pickle')!r}, 'rb'))")
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(torch.__version__ < (2, 11), reason="torch opens no program that a much later torch exported")
def test_an_exported_program_gives_its_results_and_gradients(release, results):
    program = torch.export.load(release / "program.pt2").module()
    torch.testing.assert_close(RECIPES["use_program"](program), results["program"])


def test_every_op_still_takes_the_calls_that_a_program_may_hold(release):
    for line in (release / "schemas.txt").read_text().splitlines():
        old = torch._C.parse_schema(line)
        namespace, name = old.name.split("::")
        new = getattr(getattr(getattr(torch.ops, namespace), name), old.overload_name or "default")._schema
        assert new.is_backward_compatible_with(old), line
