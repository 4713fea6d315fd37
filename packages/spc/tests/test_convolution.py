"""Both convolutions, and their neighbour tables."""

import pytest
import torch
from torch.nn import functional

from geomops import spc
from geomops.spc import reference

BOTH = pytest.mark.parametrize("transposed", [False, True], ids=["conv3d", "conv_transpose3d"])


def function(transposed):
    return spc.conv_transpose3d if transposed else spc.conv3d


def rows(tree, level, channels, dtype=torch.float64):
    return torch.randn(int(tree.num_points(level).sum()), channels, device=tree.octrees.device).to(dtype)


def expected_table(tree, level, vectors, jump, transposed):
    tables, first_row = [], 0
    for octree in tree.octrees.cpu().split(tree.lengths.tolist()):
        levels = reference.levels_of_octree(octree, tree.max_level)
        outputs = levels[level + jump if transposed else level - jump]
        table = reference.neighbours(levels[level], outputs, vectors.cpu(), jump, transposed)
        tables.append(torch.where(table < 0, -1, table + first_row))
        first_row += len(levels[level])
    return torch.cat(tables, 1).int().to(tree.octrees.device)


@BOTH
@pytest.mark.parametrize(
    ("size", "before", "jump"), [(1, 0, 0), (3, 1, 0), (3, 0, 0), (2, 0, 1), (3, 1, 1), (4, 1, 2), (1, 0, 3), (5, 2, 0)]
)
def test_against_dense_convolutions(device, cube, assert_matches, size, before, jump, transposed):
    tree = spc.Spc(*spc.random_spc_octrees(2, 3, device))
    level, stride = 3 - jump if transposed else 3, 2**jump
    input = rows(tree, level, 3).requires_grad_()
    weight = torch.randn(size**3, 3, 2, dtype=torch.float64, device=device, requires_grad=True)
    bias = torch.randn(2, dtype=torch.float64, device=device, requires_grad=True)
    arguments = tree.octrees, tree.point_hierarchies, level, tree.pyramids, tree.exsum
    out, out_level = function(transposed)(*arguments, input, weight, cube(size, before, device), jump, bias)
    assert out_level == (3 if transposed else 3 - jump)

    grids, side = spc.to_dense(**tree.to_dict(), input=input, level=level), 2**out_level
    kernel = weight.unflatten(0, [size] * 3)
    if transposed:
        dense = functional.conv_transpose3d(
            functional.pad(grids, [0, size] * 3), kernel.permute(3, 4, 0, 1, 2), bias, stride
        )
        dense = dense[..., before:, before:, before:]
    else:
        dense = functional.conv3d(
            functional.pad(grids, [before, size] * 3), kernel.permute(4, 3, 0, 1, 2), bias, stride
        )
    occupied = spc.to_dense(**tree.to_dict(), input=torch.ones_like(out[:, :1]), level=out_level)
    expected = dense[..., :side, :side, :side] * occupied
    actual = spc.to_dense(**tree.to_dict(), input=out, level=out_level)
    assert_matches(actual, expected)
    grad, leaves = torch.randn_like(expected), (input, weight, bias)
    for pair in zip(
        torch.autograd.grad(actual, leaves, grad), torch.autograd.grad(expected, leaves, grad), strict=True
    ):
        assert_matches(*pair)


# Few taps walk from the root, and many use bricks. The widest reach past the bricks around their own.
@BOTH
@pytest.mark.parametrize("jump", [0, 1, 2, 4])
@pytest.mark.parametrize(("taps", "reach"), [(1, 1), (40, 2), (300, 11)])
def test_tables_for_any_vectors(device, spc_of, shell, strided, taps, reach, jump, transposed):
    tree = spc_of(
        [shell(5, 200, 0.3), shell(5, 0), torch.randint(5, (60, 3)), 31 - torch.randint(3, (20, 3))], 5, device
    )
    level, vectors = 5 - jump if transposed else 5, torch.randint(-reach, reach + 1, (taps, 3), device=device)
    arguments = {name: strided(getattr(tree, name)) for name in ("octrees", "point_hierarchies", "pyramids", "exsum")}
    table = spc.neighbour_table(
        **arguments, level=level, kernel_vectors=strided(vectors), jump=jump, transposed=transposed
    )
    assert torch.equal(table.neighbours, expected_table(tree, level, vectors, jump, transposed))


@BOTH
@pytest.mark.parametrize("jump", [0, 15])
def test_the_deepest_level_and_the_longest_vectors(device, spc_of, cube, jump, transposed):
    tree = spc_of([torch.tensor([[0, 0, 0], [32767, 32767, 32767], [32767, 32766, 32767], [0, 0, 32767]])], 15, device)
    far = torch.tensor([[32767] * 3, [0, 0, 32767], [0, 0, 32768], [0, 2**16, 0], [2**24, 0, 0], [2**32, 0, 2**62]])
    vectors = torch.cat([far, cube(3, 1), -far.flip(0)]).to(device)
    level = 15 - jump if transposed else 15
    table = spc.neighbour_table(**tree.to_dict(), level=level, kernel_vectors=vectors, jump=jump, transposed=transposed)
    assert torch.equal(table.neighbours, expected_table(tree, level, vectors, jump, transposed))


def test_nodes_without_children(device, cube):
    tree = spc.Spc.from_list([torch.tensor([7, 0, 3, 17, 255, 0, 0, 254], dtype=torch.uint8, device=device)])
    for jump in range(4):
        table = spc.neighbour_table(**tree.to_dict(), level=3, kernel_vectors=cube(5, 2, device), jump=jump)
        assert torch.equal(table.neighbours, expected_table(tree, 3, cube(5, 2), jump, False))


def test_a_large_batch_agrees_with_queries(device, spc_of, shell, cube):
    tree, vectors = spc_of([shell(7, 30_000)] * 2 + [shell(7, 9)] * 60, 7, device), cube(3, 1, device)
    entries = spc.neighbour_table(**tree.to_dict(), level=7, kernel_vectors=vectors).neighbours
    first_row = 0
    for octree in tree.octrees.split(tree.lengths.tolist()):
        item = spc.Spc.from_list([octree])
        size, first = item.pyramids[0, :, 7].tolist()
        found = spc.unbatched_query(
            octree, item.exsum, (item.point_hierarchies[first:] + vectors[:, None]).flatten(0, 1), 7
        )
        expected = torch.where(found < 0, -1, found - first + first_row).view(27, size)
        assert torch.equal(entries[:, first_row : first_row + size].long(), expected)
        first_row += size


@BOTH
def test_every_dtype_and_any_strides(device, float_dtype, cube, strided, assert_matches, with_gradient, transposed):
    tree, vectors = spc.Spc(*spc.random_spc_octrees(2, 3, device)), cube(3, 1, device)
    input, weight = (
        strided(rows(tree, 3, 16, float_dtype)),
        strided(torch.randn(27, 16, 8, device=device).to(float_dtype) / 20),
    )
    convolve = function(transposed)
    actual = with_gradient(
        lambda x: convolve(**tree.to_dict(), level=3, input=x, weight=weight, kernel_vectors=vectors)[0], input
    )
    table = expected_table(tree, 3, vectors, 0, transposed)
    expected = with_gradient(reference.convolve, input.double(), weight.double(), table)
    assert actual[0].dtype == float_dtype
    for pair in zip(actual, expected, strict=True):
        assert_matches(*pair)


def test_a_single_tap_keeps_its_offset(device):
    tree, vectors = spc.Spc.make_dense(1, device), torch.tensor([[0, 0, 1]], device=device)
    input, weight = torch.arange(8.0, device=device)[:, None], torch.ones(1, 1, 1, device=device)
    out, _ = spc.conv3d(**tree.to_dict(), level=1, input=input, weight=weight, kernel_vectors=vectors)
    assert out.flatten().tolist() == [1, 0, 3, 0, 5, 0, 7, 0]


@BOTH
@pytest.mark.parametrize(("octrees", "taps"), [([], 8), ([[0], [0]], 8), ([[3]], 0)], ids=["batch", "items", "taps"])
def test_empty_inputs(device, cube, octrees, taps, transposed):
    tree = spc.Spc.from_list([torch.tensor(item, dtype=torch.uint8) for item in octrees]).to(device)
    level = 0 if transposed else tree.max_level
    input = rows(tree, level, 2).requires_grad_()
    weight, bias = input.new_ones(taps, 2, 3).requires_grad_(), input.new_ones(3)
    out, out_level = function(transposed)(
        **tree.to_dict(),
        level=level,
        input=input,
        weight=weight,
        kernel_vectors=cube(2, 0, device)[:taps],
        jump=tree.max_level,
        bias=bias,
    )
    assert torch.equal(out, torch.ones_like(rows(tree, out_level, 3)))
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), (input, weight)))


@BOTH
def test_a_shared_table(device, cube, transposed):
    tree = spc.Spc(*spc.random_spc_octrees(2, 3, device))
    shared = tree.to_dict() | {"level": 2, "kernel_vectors": cube(3, 1, device), "jump": 1}
    table = spc.neighbour_table(**shared, transposed=transposed)
    input, weight = rows(tree, 2, 4), torch.randn(27, 4, 5, dtype=torch.float64, device=device)
    expected = function(transposed)(**shared, input=input, weight=weight)[0]
    assert torch.equal(function(transposed)(**shared, input=input, weight=weight, table=table)[0], expected)
    assert torch.equal(spc.convolve(input, weight, table), expected)
    with pytest.raises(ValueError, match="table has"):
        function(not transposed)(**shared, input=input, weight=weight, table=table)


def test_the_old_layout_of_exsum(device, cube):
    tree = spc.Spc(*spc.random_spc_octrees(2, 2, device))
    old = torch.cat([functional.pad(item, (1, 0)) for item in tree.exsum.split(tree.lengths.tolist())])
    layer = spc.Conv3d(2, 2, cube(3, 1)).to(device)
    arguments = tree.to_dict() | {"level": 2, "input": rows(tree, 2, 2, torch.float32)}
    expected, arguments["exsum"] = layer(**arguments)[0], old
    for call in (layer, lambda **given: spc.conv3d(**given, **layer.state_dict())):
        with pytest.warns(DeprecationWarning, match="exsum") as caught:
            assert torch.equal(call(**arguments)[0], expected)
        assert caught[0].filename == __file__
