"""The import name gives the objects of geomops.correlation, and opens the original's pickles."""

import pickle

import torch

import spatial_correlation_sampler
from geomops import correlation
from geomops.correlation import reference


def test_both_names_are_the_same_objects():
    assert spatial_correlation_sampler.__all__ == ["SpatialCorrelationSampler", "spatial_correlation_sample"]
    for name in spatial_correlation_sampler.__all__:
        for module in (spatial_correlation_sampler, spatial_correlation_sampler.spatial_correlation_sampler):
            assert getattr(module, name) is getattr(correlation, name)


def originals_pickle(**settings):
    """The original's layer holds these attributes too, so only the name of its class's module differs."""
    ours = pickle.dumps(torch.nn.Sequential(correlation.SpatialCorrelationSampler(**settings)), protocol=2)
    theirs = ours.replace(b"geomops.correlation.layers\n", b"spatial_correlation_sampler.spatial_correlation_sampler\n")
    assert b"geomops" not in theirs
    return theirs


def test_a_pickled_model_loads_and_runs(device, assert_matches):
    settings = {"kernel_size": 3, "patch_size": (3, 5), "stride": 2, "padding": 1, "dilation_patch": 2}
    (layer,) = pickle.loads(originals_pickle(**settings))
    first, second = torch.randn(2, 2, 3, 9, 8, device=device)
    expected = reference.spatial_correlation_sample(first.double(), second.double(), **settings)
    assert_matches(layer(first, second), expected)


def test_a_new_process_needs_no_import_to_open_it(run_python):
    result = run_python(f"import pickle; assert pickle.loads({originals_pickle(patch_size=7)})[0].patch_size == 7")
    assert result.returncode == 0, result.stderr
