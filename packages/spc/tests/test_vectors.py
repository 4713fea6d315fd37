"""Kaolin's recorded results."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from geomops import spc

PATH = Path(__file__).with_name("spc.npz")
with np.load(PATH) as file:
    CASES = sorted({key.split("/")[0] for key in file.files})


def flatten(result):
    if isinstance(result, spc.Spc):
        names = ["octrees", "lengths", "max_level", "pyramids", "exsum", "point_hierarchies"]
        return [getattr(result, name) for name in names] + ([] if result.features is None else [result.features])
    return list(result) if isinstance(result, tuple) else [result]


def build_module(args, fields, tensors, device):
    module = getattr(spc, args["op"])(kernel_vectors=tensors.pop("kernel_vectors").cpu(), **args["init"])
    recorded = {name.removeprefix("state_"): value for name, value in fields.items() if name.startswith("state_")}
    torch.testing.assert_close(dict(module.state_dict()), recorded, rtol=0, atol=1e-7)
    return module.to(device)


@pytest.mark.parametrize("case", CASES)
def test_recorded_case(case, device, load_vectors, assert_matches):
    args, fields = load_vectors(PATH, case, "cpu")
    tensors = {
        name: fields[name] if name.startswith(("lengths", "pyramid")) else fields[name].to(device)
        for name in args["tensors"]
    }
    kwargs = {name: device if name == "device" and value is None else value for name, value in args["kwargs"].items()}
    if "seed" in args:
        torch.manual_seed(args["seed"])
    call, leaves = getattr(spc, args["op"]), dict(tensors)
    if "init" in args:
        call = build_module(args, fields, tensors, device)
        leaves |= dict(call.named_parameters())
    for name in args["grads"]:
        leaves[name].requires_grad_()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*deprecated")
        results = flatten(call(**tensors, **kwargs))

    assert len(results) == args["outputs"]
    for i, result in enumerate(results):
        expected = fields[f"out{i}"]
        if not isinstance(result, torch.Tensor):
            assert type(result) is int
            assert result == expected.item()
            continue
        assert result.dtype == expected.dtype
        assert result.device.type == ("cpu" if i in args["on_cpu"] else device.type)
        assert_matches(result, expected, args["tol"])

    if args["grads"]:
        through = [i for i in range(len(results)) if f"grad_out{i}" in fields]
        torch.autograd.backward([results[i] for i in through], [fields[f"grad_out{i}"].to(device) for i in through])
        for name in args["grads"]:
            assert_matches(leaves[name].grad, fields[f"grad_{name}"], args["tol"])
