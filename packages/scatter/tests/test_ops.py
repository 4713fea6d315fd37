"""The registered ops keep PyTorch's contract, and are safe to call directly."""

import re

import pytest
import torch

import geomops.scatter

ops = torch.ops.geomops_scatter

GRID = [1.0, 1.0, 1.0], [-2.0, -2.0, -2.0, 2.0, 2.0, 2.0]


def floats(index, rows):
    return torch.randn(3, rows, dtype=torch.float64, device=index.device).t().requires_grad_()


def layout(index):
    return ops.group_index(index, 5)


def winners(index):
    return ops.extremum(floats(index, 12), layout(index), 5, True, True, False)[1]


# From 12 indices below 5 to the op's arguments.
ARGUMENTS = {
    "group_rows": lambda index: (index.view(6, 2) - 1,),
    "group_index": lambda index: (index, 5),
    "group_csr": lambda index: (index.view(2, 6).sort().values, 7),
    "flatten_index": lambda index: (index.view(2, 3, 2), 5),
    "group_sum": lambda index: (floats(index, 12), index, None, 5, False),
    "group_sum-mean": lambda index: (floats(index, 12), layout(index), floats(index, 5), 5, True),
    "gather": lambda index: (floats(index, 5), index, 12, True),
    "extremum": lambda index: (floats(index, 12), index, 5, True, True, True),
    "extremum_values": lambda index: (floats(index, 12), layout(index), 5, False, False),
    "route": lambda index: (floats(index, 5), layout(index), winners(index), 12),
    "product": lambda index: (floats(index, 12), index, 5),
    "softmax": lambda index: (floats(index, 12), layout(index), 5),
    "softmax_gradient": lambda index: (floats(index, 12), floats(index, 12), layout(index), 5),
    "log_softmax": lambda index: (floats(index, 12), layout(index), 5, 0.5),
    "log_sum_exp": lambda index: (floats(index, 12), index.int(), 5, 0.5),
    "log_sum_exp_gradient": lambda index: (floats(index, 5), floats(index, 12), index, floats(index, 12), 0.5, True),
    "squared_distances": lambda index: (floats(index, 12), layout(index), 5),
    "centre": lambda index: (floats(index, 12), index, floats(index, 5)),
    "find_cells": lambda index: (floats(index, 12), *GRID),
    "fill_voxels": lambda index: (floats(index, 12), *GRID, 2, 5),
}


def test_every_op_has_arguments_here():
    names = [name.split("::") for name in torch._C._dispatch_get_all_op_names()]
    assert {name for space, name in names if space == "geomops_scatter"} == {case.split("-")[0] for case in ARGUMENTS}


@pytest.mark.parametrize("case", ARGUMENTS)
def test_opcheck(case, device):
    args = ARGUMENTS[case](torch.randint(5, [12], device=device))
    outcome = torch.library.opcheck(getattr(ops, case.split("-")[0]).default, args)
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize("case", [case for case in ARGUMENTS if re.match("group_sum|ext|pro|.*soft|squ|cen", case)])
def test_a_source_longer_than_its_groups_is_refused(case, device):
    index = torch.randint(5, [12], device=device)
    _, *others = ARGUMENTS[case](index)
    with pytest.raises(ValueError, match=r"index|layout|grad"):
        getattr(ops, case.split("-")[0])(floats(index, 1000), *others)


def test_a_profile_names_the_op():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        geomops.scatter.scatter_mean(torch.ones(3), torch.tensor([0, 1, 1]))
    assert "geomops_scatter::group_sum" in {event.name for event in profile.events()}
