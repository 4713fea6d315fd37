"""Structure that is kept serves every later call: whatever mode it was built in, and whatever a user edits."""

import copy
import pickle

import pytest
import torch

from geomops import graphconv, scatter, spc
from geomops import sparsetensor as ME


def cells(device):
    return torch.tensor([[0, 0], [1, 2], [0, 1], [1, 3], [0, 1], [1, 7]], dtype=torch.int32, device=device)


def on(x, features):
    key = x.coordinate_map_key
    return type(x)(features[: len(x)], None, 1, key, x.coordinate_manager)


def through_layers(x, features):
    x = on(x, features)
    coarse = ME.MinkowskiAvgPooling(3, 2, dimension=1)(ME.MinkowskiConvolution(2, 2, 3, dimension=1).to(x.device)(x))
    fine = ME.MinkowskiPoolingTranspose(2, 2, dimension=1)(coarse)
    parts = ME.MinkowskiInstanceNorm(2).to(x.device)(fine).F, fine.features_at(1), *fine.decomposed_features
    return torch.cat([*parts, fine.F * fine.C])


def through_points(field, features):
    field = on(field, features)
    return torch.cat([field.sparse(2).slice(field).F, field.splat().interpolate(field).F, field.features_at(0)])


def through_octree(tree, features):
    pyramid, hierarchy = tree.pyramids[0], tree.point_hierarchies
    trinkets = spc.unbatched_make_trinkets(hierarchy, pyramid, *spc.unbatched_make_dual(hierarchy, pyramid))[0]
    corners, root = features.repeat(2, 1)[:8], trinkets.new_zeros(1)
    return spc.unbatched_interpolate_trilinear(features.new_zeros(1, 1, 3), root, hierarchy, trinkets, corners, 0)


# How to build each, and how to use it on six rows of features.
KEPT = {
    "Groups of an index": (lambda c: scatter.Groups(c[:, 1]), lambda groups, x: groups.reduce(x, "max")),
    "Groups of rows": (scatter.Groups, lambda groups, x: groups.gather(groups.reduce(x))),
    "Adjacency": (lambda c: graphconv.Adjacency(c % 6, 6, True), lambda graph, x: graphconv.gather_scatter(x, graph)),
    "faces": (
        lambda c: graphconv.Adjacency.from_faces(c.view(4, 3) % 6, 6),
        lambda graph, x: graphconv.gather_scatter(x, graph),
    ),
    "SparseTensor": (lambda c: ME.SparseTensor(c.float(), c), through_layers),
    "TensorField": (lambda c: ME.TensorField(c.float(), c.float()), through_points),
    "Spc": (lambda c: spc.Spc.make_dense(1, c.device), through_octree),
}
WAYS = {
    "built": lambda value: value,
    "copied": copy.deepcopy,
    "unpickled": lambda value: pickle.loads(pickle.dumps(value)),
    "moved": lambda value: value.to("cpu").to(getattr(value, "octrees", value).device),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KEPT)
def test_structure_from_inference_mode_serves_training(kind, way, device):
    build, use = KEPT[kind]
    features = torch.randn(6, 2, device=device, requires_grad=True)
    with torch.inference_mode():
        kept = WAYS[way](build(cells(device)))
        use(kept, features.detach())
    gradients = []
    for each in (kept, build(cells(device))):
        torch.manual_seed(0)
        gradients += torch.autograd.grad(use(each, features).square().sum(), features)
    torch.testing.assert_close(*gradients)


HANDED_OUT = {
    "decomposition_permutations": lambda x: x.decomposition_permutations,
    "origin_map": lambda x: x.coordinate_manager.origin_map(x.coordinate_map_key)[1],
    "batch indices": lambda x: x.coordinate_manager.origin_map(x.coordinate_map_key)[:1],
    "unique_index": lambda x: [x.unique_index, x.inverse_mapping],
    "get_coordinates": lambda x: [x.coordinate_manager.get_coordinates(x.coordinate_map_key)],
    "decomposed_coordinates": lambda x: x.decomposed_coordinates,
}


@pytest.mark.parametrize("what", HANDED_OUT)
def test_editing_what_was_handed_out_changes_no_later_result(what, device):
    def results(x):
        return x.features_at(1), x.decomposed_features, x.slice(x).F, x.unique_index, x.C

    edited, fresh = (ME.SparseTensor(cells(device).float(), cells(device)) for _ in range(2))
    for each in HANDED_OUT[what](edited):
        each -= 1
    torch.testing.assert_close(results(edited), results(fresh))


def test_the_same_for_a_field_and_an_octree(device):
    field, tree = ME.TensorField(cells(device).float(), cells(device).float()), spc.Spc.make_dense(1, device)
    field.decomposition_permutations[1].sub_(1)
    tree.num_points(1).sub_(1)
    assert field.features_at(1)[:, 1].tolist() == [2, 3, 7]
    assert tree.num_points(1).tolist() == [8]


def test_layers_run_after_type_has_cast_their_integer_buffers(device):
    block = ME.modules.resnet_block.BasicBlock(2, 2, dimension=1).to(device)
    cast, x = copy.deepcopy(block).type(torch.float32), ME.SparseTensor(cells(device).float(), cells(device))
    torch.testing.assert_close(cast(x).F, block(x).F, rtol=1e-4, atol=1e-4)
    assert cast.norm1.bn.num_batches_tracked == 1

    layer, tree = spc.Conv3d(1, 1, torch.zeros(1, 3, dtype=torch.int16)).to(device), spc.Spc.make_dense(1, device)
    arguments = {**tree.to_dict(), "level": 1, "input": torch.ones(8, 1, device=device)}
    torch.testing.assert_close(layer(**arguments), layer.type(torch.float32)(**arguments))
