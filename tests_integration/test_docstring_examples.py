"""The examples in the docstrings print what they show, each by itself."""

import doctest

import pytest

MAIN_NAMES = {
    "scatter": ["DynamicScatter", "Groups", "Voxelization", "gather_coo", "scatter", "segment_coo", "segment_csr"],
    "graphconv": ["Adjacency", "Adjacency.from_faces", "GraphConv", "gather_scatter"],
    "correlation": ["CorrBlock", "CorrBlock1D", "Correlation", "SpatialCorrelationSampler", "correlation_lookup"],
    "spc": ["Conv3d", "Spc", "exponential_integration", "scan_octrees", "unbatched_query", "unbatched_raytrace"],
    "sparsetensor.modules": ["resnet_block.BasicBlock"],
}


@pytest.mark.parametrize("package", MAIN_NAMES)
def test_examples(package, public_names):
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner(verbose=False)
    found = [test for name, value in public_names(package).items() for test in finder.find(value, name, globs={})]
    assert set(MAIN_NAMES[package]) <= {test.name for test in found if test.examples}
    assert [test.name for test in found if runner.run(test).failed] == []
