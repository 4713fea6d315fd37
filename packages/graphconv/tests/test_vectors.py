"""Results recorded from PyTorch3D. The reference must match them too."""

import json
from pathlib import Path

import numpy as np
import pytest

import geomops.graphconv
from geomops.graphconv import _C, GraphConv, reference

VECTORS = Path(__file__).with_name("graphconv.npz")

with np.load(VECTORS) as file:
    OPS = {key.removesuffix("/args"): json.loads(str(file[key]))["op"] for key in file.files if key.endswith("/args")}

LAYERS = [case for case, op in OPS.items() if op == "GraphConv"]
RAW = [case for case, op in OPS.items() if op == "_C.gather_scatter"]
SUMS = [case for case in OPS if case not in LAYERS + RAW]


@pytest.fixture
def assert_recorded(assert_matches):
    def check(actual, expected):
        assert (actual.dtype, actual.device) == (expected.dtype, expected.device)
        assert_matches(actual, expected)

    return check


@pytest.fixture
def check_sum(assert_recorded):
    def check(function, recorded, edges, directed):
        input = recorded["input"].requires_grad_()
        output = function(input, edges, directed)
        assert_recorded(output, recorded["output"])
        output.backward(recorded["grad_output"])
        assert_recorded(input.grad, recorded["grad_input"])

    return check


@pytest.mark.parametrize("case", SUMS)
def test_sum(case, graph, device, load_vectors, check_sum):
    args, recorded = load_vectors(VECTORS, case, device)
    directed = args.get("directed", False)
    edges = graph(recorded["edges"], len(recorded["input"]), directed)
    check_sum(geomops.graphconv.gather_scatter, recorded, edges, directed)


@pytest.mark.parametrize("function", [geomops.graphconv.gather_scatter_python, reference.gather_scatter])
@pytest.mark.parametrize("case", SUMS)
def test_sum_in_plain_pytorch(case, function, device, load_vectors, check_sum):
    args, recorded = load_vectors(VECTORS, case, device)
    check_sum(function, recorded, recorded["edges"], args.get("directed", False))


@pytest.mark.parametrize("case", RAW)
def test_raw_entry_point(case, device, load_vectors, assert_recorded):
    args, recorded = load_vectors(VECTORS, case, device)
    output = _C.gather_scatter(recorded["input"], recorded["edges"], args["directed"], args["backward"])
    assert_recorded(output, recorded["output"])


@pytest.mark.parametrize("case", LAYERS)
def test_layer(case, graph, device, load_vectors, assert_recorded):
    args, recorded = load_vectors(VECTORS, case, device)
    del args["op"]
    layer = GraphConv(**args).to(device)
    state = {name: value for name, value in recorded.items() if name.startswith(("w0.", "w1."))}
    layer.load_state_dict(state)
    verts, edges = recorded["verts"].requires_grad_(), recorded["edges"]
    assert_recorded(reference.graph_conv(verts, edges, state, layer.directed), recorded["output"])

    output = layer(verts, graph(edges, len(verts), layer.directed))
    assert_recorded(output, recorded["output"])
    output.backward(recorded["grad_output"])
    for name, leaf in [("verts", verts), *layer.named_parameters()]:
        assert_recorded(leaf.grad, recorded[f"grad_{name}"])
