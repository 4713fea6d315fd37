"""Every wrong argument of the functions on octrees is refused by name."""

import inspect

import pytest
import torch

from geomops import spc

FUNCTIONS = [
    spc.scan_octrees,
    spc.generate_points,
    spc.unbatched_get_level_points,
    spc.unbatched_points_to_octree,
    spc.quantize_points,
    spc.points_to_morton,
    spc.morton_to_points,
    spc.points_to_corners,
    spc.uint8_to_bits,
    spc.bits_to_uint8,
    spc.uint8_bits_sum,
    spc.feature_grids_to_spc,
    spc.to_dense,
    spc.unbatched_pointcloud_to_spc,
    spc.unbatched_query,
    spc.unbatched_make_dual,
    spc.unbatched_make_trinkets,
    spc.coords_to_trilinear_coeffs,
    spc.unbatched_interpolate_trilinear,
    spc.conv3d,
    spc.conv_transpose3d,
    spc.neighbour_table,
]
ANY_SHAPE = {"x", "morton", "uint8_t"}
ANY_DTYPE = {"bool_t", "feature_grids"}


def make_arguments(function, device):
    tree = spc.Spc.make_dense(2, device)
    cells, pyramid = tree.point_hierarchies, tree.pyramids[0]
    dual = spc.unbatched_make_dual(cells, pyramid)
    floats = {
        "x": (5, 3),
        "pointcloud": (5, 3),
        "query_coords": (5, 3),
        "coords": (5, 2, 3),
        "features": (5, 2),
        "feats": (125, 2),
        "input": (64, 2),
        "weight": (4, 2, 3),
        "bias": (3,),
        "feature_grids": (1, 2, 3, 3, 3),
    }
    known = tree.to_dict() | {name: torch.rand(shape, device=device) for name, shape in floats.items()}
    known |= {
        "level": 2,
        "octree": tree.octrees,
        "pyramid": pyramid,
        "point_hierarchy": cells,
        "uint8_t": tree.octrees,
        "point_hierarchy_dual": dual[0],
        "pyramid_dual": dual[1],
        "kernel_vectors": cells[:4],
        "morton": tree.exsum,
        "trinkets": spc.unbatched_make_trinkets(cells, pyramid, *dual)[0],
        "pidx": torch.arange(9, 14, device=device),
        "points": cells[:10].view(5, 2, 3) if function is spc.coords_to_trilinear_coeffs else cells[:10],
        "bool_t": spc.uint8_to_bits(tree.octrees),
        "masks": known["feature_grids"][:, 0] > 0.5,
    }
    arguments = {name: known[name] for name in inspect.signature(function).parameters if name in known}
    function(**arguments)
    return arguments


@pytest.fixture(params=FUNCTIONS, ids=lambda function: function.__name__)
def function(request):
    return request.param


def refuses(function, device, error, spoil, skip=()):
    arguments = make_arguments(function, device)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and name not in skip:
            with pytest.raises(error, match=name):
                function(**arguments | {name: spoil(value)})


def test_lists(device, function):
    refuses(function, device, TypeError, torch.Tensor.tolist)


def test_dtypes(device, function):
    skip = ANY_DTYPE | ({"input"} if function is spc.to_dense else set())
    refuses(function, device, ValueError, lambda tensor: tensor.to(torch.complex64), skip)


def test_ranks(device, function):
    refuses(function, device, ValueError, lambda tensor: tensor[..., None], ANY_SHAPE)


def test_row_counts(device, function):
    free = {"points", "pointcloud", "query_coords", "kernel_vectors", "bool_t", "feature_grids", "feats"}
    arguments = make_arguments(function, device)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and name not in ANY_SHAPE | free:
            with pytest.raises(ValueError, match=r"expected|counts"):
                function(**arguments | {name: torch.cat([value] * 2)})


def test_mixed_devices(cuda, function):
    arguments = make_arguments(function, cuda)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    for name, value in tensors.items():
        if not value.is_cuda or sum(each.is_cuda for each in tensors.values()) > 1:
            with pytest.raises(RuntimeError, match="is on"):
                function(**arguments | {name: value.cpu() if value.is_cuda else value.cuda()})


@pytest.mark.parametrize("function", [each for each in FUNCTIONS if "level" in inspect.signature(each).parameters])
def test_levels(device, function):
    arguments = make_arguments(function, device)
    has_depth = "pyramid" in arguments or "pyramids" in arguments
    for level in (-4 if function is spc.to_dense else -1, 3 if has_depth else 16):
        with pytest.raises(ValueError, match=f"level is {level}"):
            function(**arguments | {"level": level})
    with pytest.raises(TypeError, match="level"):
        function(**arguments | {"level": 2.0})


@pytest.mark.parametrize("function", [spc.conv3d, spc.conv_transpose3d, spc.neighbour_table])
@pytest.mark.parametrize(("jump", "message"), [(-1, "jump is -1"), (3, "output level")])
def test_jumps(device, function, jump, message):
    with pytest.raises(ValueError, match=message):
        function(**make_arguments(function, device), jump=jump)


@pytest.mark.parametrize("function", [spc.to_dense, spc.conv3d, spc.conv_transpose3d, spc.neighbour_table])
def test_only_the_keys_of_an_spc_are_ignored(device, function):
    arguments = make_arguments(function, device)
    function(**arguments, lengths=None, max_level=None)
    with pytest.raises(TypeError, match="features"):
        function(**arguments, features=None)
