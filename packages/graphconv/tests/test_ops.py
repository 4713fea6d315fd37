"""The registered ops keep PyTorch's contract, and are safe to call directly."""

import pytest
import torch

from geomops.graphconv import gather_scatter

ops = torch.ops.geomops_graphconv

TO_FIRST, TO_SECOND, TO_BOTH = range(3)


def rows(edges):
    return torch.randn(3, 5, dtype=torch.float64, device=edges.device).t().requires_grad_()


def weights(edges):
    return torch.randn(len(edges), dtype=torch.float64, device=edges.device, requires_grad=True)


def layouts(edges, weighted):
    return [ops.sort_edges(edges, 5, direction, weighted, 0) for direction in (TO_FIRST, TO_SECOND)]


# From edges on 5 vertices to the op's arguments.
ARGUMENTS = {
    "sort_edges": lambda edges: (edges, 5, TO_BOTH, False, 0),
    "sort_edges-weighted-clustered": lambda edges: (edges.int(), 5, TO_SECOND, True, 2),
    "neighbour_sum": lambda edges: (rows(edges), edges, None, None, None, rows(edges), TO_BOTH, None, False),
    "neighbour_sum-sorted": lambda edges: (
        rows(edges),
        edges,
        *layouts(edges, False),
        None,
        None,
        TO_FIRST,
        len(edges),
        False,
    ),
    "neighbour_sum-mean": lambda edges: (
        rows(edges),
        edges,
        *layouts(edges, True),
        weights(edges),
        None,
        TO_FIRST,
        None,
        True,
    ),
    "edge_sum": lambda edges: (rows(edges), edges, TO_SECOND),
    "edge_dots": lambda edges: (rows(edges), rows(edges), edges, TO_BOTH),
}


def test_every_op_has_arguments_here():
    names = [name.split("::") for name in torch._C._dispatch_get_all_op_names()]
    assert {name for space, name in names if space == "geomops_graphconv"} == {case.split("-")[0] for case in ARGUMENTS}


@pytest.mark.parametrize("case", ARGUMENTS)
def test_opcheck(case, device):
    args = ARGUMENTS[case](torch.randint(5, [12, 2], device=device))
    outcome = torch.library.opcheck(getattr(ops, case.split("-")[0]).default, args)
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("case", "position"),
    [("neighbour_sum", 5), ("neighbour_sum-sorted", 2), ("neighbour_sum-mean", 4), ("edge_dots", 1)],
    ids=["base", "layout", "weights", "senders"],
)
def test_an_argument_that_is_too_short_is_refused(case, position, device):
    args = list(ARGUMENTS[case](torch.randint(5, [12, 2], device=device)))
    args[position] = args[position][:-1]
    op = getattr(ops, case.split("-")[0]).default
    with pytest.raises(ValueError, match=op._schema.arguments[position].name):
        op(*args)


def test_backward_reuses_the_sort_of_forward(device):
    input = torch.randn(1000, 128, device=device, requires_grad=True)
    edges = torch.randint(1000, [400_000, 2], device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as forward:
        output = gather_scatter(input, edges)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as backward:
        output.sum().backward()
    for profile, expected in [(forward, {"sort_edges", "neighbour_sum"}), (backward, {"neighbour_sum"})]:
        names = {event.name for event in profile.events() if event.name.startswith("geomops_graphconv::")}
        assert {name.split("::")[1] for name in names} == expected
