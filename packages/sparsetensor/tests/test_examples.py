"""The examples in the docstrings of the MinkowskiEngine API give what they show, each by itself."""

import doctest

import pytest

import geomops.sparsetensor as ME

NAMES = {name: getattr(module, name) for module in (ME, ME.utils) for name in module.__all__}
SHOWN = [
    name
    for name, value in NAMES.items()
    if ".minkowski." in getattr(value, "__module__", "") and ">>>" in (value.__doc__ or "")
]


def test_the_main_names_have_examples():
    main = "SparseTensor TensorField CoordinateManager KernelGenerator MinkowskiConvolution cat sparse_quantize"
    assert set(main.split()) <= set(SHOWN)


@pytest.mark.parametrize("name", SHOWN)
def test_an_example(name):
    example = doctest.DocTestParser().get_doctest(NAMES[name].__doc__, {}, name, None, None)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0
