"""The detectors' scenes resemble the real ones, and the timed calls do the whole job. No time is asserted."""

import copy
import importlib
from pathlib import Path

import pytest
import torch

pytest.importorskip("geomops.sparsetensor.spconv")


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("bench_spconv")


@pytest.mark.parametrize(("name", "real"), [("second", 52_267), ("centerpoint", 470_882), ("spunet", 32_493)])
def test_generated_scenes_have_about_the_real_sizes(bench, name, real):
    task = bench.TASKS[name](None)
    assert len(task.indices) == pytest.approx(real, rel=0.25)
    assert (task.indices[:, 1:] < task.shape).all()


@pytest.mark.parametrize("name", ["second", "centerpoint", "spunet"])
def test_the_timed_calls_agree_with_float64(bench, name, device, assert_matches):
    task = bench.TASKS[name](None, small=True)
    model, seen = copy.deepcopy(task.model).to(device, torch.float64).eval(), []
    task.model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    result = bench.inference(task, "float32", device)()
    with torch.no_grad():
        expected = model(seen[0].replace_feature(seen[0].features.double()))
    scale = expected.abs().max()
    assert_matches(result / scale, expected / scale, 1e-4)
    gradients = bench.training_step(task, "float32", device)()
    assert [each.shape for each in gradients] == [each.shape for each in model.parameters()]
    assert all(each.isfinite().all() and each.any() for each in gradients if each.dim() > 1)
