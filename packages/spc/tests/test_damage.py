"""Octrees from a damaged file are refused, or else give what the undamaged parts determine."""

import inspect
import random

import pytest
import torch

from geomops import spc

VECTORS = torch.cartesian_prod(*[torch.arange(-1, 2)] * 3)


def scan(octrees, lengths):
    return spc.scan_octrees(octrees, lengths)[1:]


def decode(octrees, pyramids, exsum):
    return spc.generate_points(octrees, pyramids, exsum)


def few_queries(octrees, exsum):
    return spc.unbatched_query(octrees, exsum, torch.cartesian_prod(*[torch.arange(16)] * 3), 4, with_parents=True)


def many_queries(octrees, exsum):
    return spc.unbatched_query(octrees, exsum, torch.cartesian_prod(*[torch.arange(16)] * 3).repeat(8, 1), 4)


def table(octrees, pyramids, exsum, point_hierarchies):
    return spc.neighbour_table(octrees, point_hierarchies, 4, pyramids, exsum, VECTORS).neighbours


def table_up(octrees, pyramids, exsum, point_hierarchies):
    return spc.neighbour_table(octrees, point_hierarchies, 3, pyramids, exsum, VECTORS, 1, True).neighbours


def dense(pyramids, point_hierarchies):
    return spc.to_dense(point_hierarchies, pyramids, torch.ones(max(0, min(pyramids[:, 0, -2].sum(), 9000)), 1))


def dual(pyramids, point_hierarchies):
    return spc.unbatched_make_dual(point_hierarchies, pyramids[0])


def trinkets(pyramids, point_hierarchies, dual_hierarchy, dual_pyramid):
    return spc.unbatched_make_trinkets(point_hierarchies, pyramids[0], dual_hierarchy, dual_pyramid)


def damage(tensor, rng):
    """A copy that is cut short, or in which a few entries have changed."""
    if rng.random() < 0.1:
        return tensor[: rng.randrange(1, len(tensor))].clone() if len(tensor) > 1 else tensor[..., :-1].clone()
    flat, limits = tensor.flatten().clone(), torch.iinfo(tensor.dtype)
    for _ in range(rng.choice([1, 1, 2, 20])):
        at = rng.randrange(len(flat))
        old = flat[at].item()
        new = rng.choice(
            [
                old + 1,
                old - 1,
                old ^ 1 << rng.randrange(7),
                0,
                limits.min,
                limits.max,
                rng.randint(limits.min, limits.max),
            ]
        )
        flat[at] = min(max(new, limits.min), limits.max)
    return flat.view_as(tensor)


def shift_a_level(pyramids, rng):
    """Pyramids that still add up, with a node counted on the wrong level."""
    pyramids, level, step = pyramids.clone(), rng.randrange(1, pyramids.shape[2] - 2), rng.choice([-1, 1])
    pyramids[0, 0, level] += step
    pyramids[0, 0, level + 1] -= step
    pyramids[0, 1, level + 1] += step
    return pyramids


BATCHED = [scan, decode, table, table_up, dense]


@pytest.mark.parametrize("call", [*BATCHED, few_queries, many_queries, dual, trinkets])
def test_random_damage(call):
    rng = random.Random(0)
    sound = spc.Spc(*spc.random_spc_octrees(2 if call in BATCHED else 1, 4)).to_dict()
    if call is trinkets:
        sound["dual_hierarchy"], sound["dual_pyramid"] = dual(sound["pyramids"], sound["point_hierarchies"])
    sound = {name: sound[name] for name in inspect.signature(call).parameters}
    expected, refused = call(**sound), 0
    for _ in range(250):
        name = rng.choice(list(sound))
        spoil = shift_a_level if name == "pyramids" and rng.random() < 0.5 else damage
        try:
            actual = call(**sound | {name: spoil(sound[name], rng)})
        except ValueError:
            refused += 1
            continue
        # Other bytes, or other cells with no bytes to contradict them, may be another sound octree.
        if name != "octrees" and (call not in (dense, dual, trinkets) or name.startswith("dual")):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert refused > 100


@pytest.mark.parametrize(
    ("spoil", "call", "message"),
    [
        ("exsum[3] = 2**30", "spc.generate_points(octrees, pyramids, exsum)", "exsum"),
        ("pass", "spc.unbatched_query(octrees, exsum, cells, 4)", "level"),
        ("cells[-1] = cells[-2]", "spc.neighbour_table(octrees, cells, 3, pyramids, exsum, cells[:2])", "point_hier"),
        ("cells[-1] = -7", "spc.unbatched_make_dual(cells, pyramids[0])", "point_hierarchy"),
    ],
    ids=["decode", "query", "table", "dual"],
)
def test_a_device_assertion(cuda, run_python, spoil, call, message):
    result = run_python(f"""
        import torch
        from geomops import spc
        tree = spc.Spc.make_dense(3)
        octrees, pyramids, exsum, cells = tree.octrees, tree.pyramids, tree.exsum, tree.point_hierarchies
        {spoil}
        {call}
        torch.cuda.synchronize()
    """)
    assert "device-side assert" in result.stderr
    assert any("Assertion" in line and message in line for line in (result.stdout + result.stderr).splitlines())
