"""The ops under merging, slicing and interpolation: layouts, repeatability, higher derivatives and registration."""

import pytest
import torch

import geomops.sparsetensor as ME
from geomops.sparsetensor import reference

OPS = torch.ops.geomops_sparsetensor


def through_every_op(field, features):
    field = ME.TensorField(features, None, 1, field.coordinate_field_map_key, field.coordinate_manager)
    x = field.sparse() * field.sparse(quantization_mode=ME.SparseTensorQuantizationMode.MAX_POOL)
    x = ME.MinkowskiBroadcastMultiplication()(x, ME.MinkowskiGlobalPooling()(x))
    return (x.slice(field) * field.splat().interpolate(field)).F


def test_results_repeat_bit_for_bit(scattered_field, with_gradient):
    field = scattered_field(20_000, 8, dtype=torch.float32)
    first, *others = (with_gradient(lambda features: through_every_op(field, features), field.F) for _ in range(3))
    for other in others:
        assert all(map(torch.equal, first, other))


def test_deterministic_mode_is_accepted(scattered_field, with_gradient, request):
    field = scattered_field()
    expected = with_gradient(lambda features: through_every_op(field, features), field.F)
    request.getfixturevalue("deterministic")
    assert all(map(torch.equal, with_gradient(lambda features: through_every_op(field, features), field.F), expected))


def test_first_and_second_derivatives(scattered_field):
    field = scattered_field(8, 2, 1, extent=1)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda features: through_every_op(field, features), field.F, fast_mode=True)


@pytest.mark.parametrize(
    "view",
    [
        lambda wide: wide[:, 1:9],
        lambda wide: wide[:, ::2],
        lambda wide: wide.t().contiguous().t(),
        lambda wide: wide[:1].expand_as(wide),
    ],
    ids=["offset", "stepped", "transposed", "expanded"],
)
def test_features_may_have_any_strides(view, scattered_field, with_gradient, assert_matches):
    field = scattered_field(channels=16, dtype=torch.float32)
    results = [
        with_gradient(lambda features: through_every_op(field, features), each)
        for each in (view(field.F), view(field.F).contiguous())
    ]
    for pair in zip(*results, strict=True):
        assert_matches(*pair)


def test_sixteen_bit_sums_run_in_float32(on_line):
    x = on_line(range(5000), [1] * 5000, dtype=torch.bfloat16)
    assert ME.MinkowskiGlobalSumPooling()(x).F.item() == torch.tensor(5000).bfloat16().item()
    assert ME.MinkowskiGlobalAvgPooling()(x.half() * 60000).F.item() == 60000


def test_what_inference_mode_cached_can_be_trained_on(scattered_field, assert_same_function):
    field = scattered_field()
    x, pool = field.sparse().detach().requires_grad_(), ME.MinkowskiGlobalSumPooling()
    with torch.inference_mode():
        pool(x).slice(field), x.slice(field), x.decomposed_features
    rows = field.C[:, 0].unique(return_inverse=True)[1]
    assert_same_function(pool(x).slice(field).F, lambda wide: reference.global_pool(x.C, wide, "sum")[rows], x.F)
    (x.slice(field).F.sum() + x.decomposed_features[0].sum()).backward()


def test_the_ops_are_registered_properly(device):
    index = torch.tensor([2, -1, 0, 2, 2], device=device)
    layout = OPS.sort_groups(index, 4)
    rows, values, weights = (
        torch.randn(*shape, device=device, requires_grad=True) for shape in ([5, 3], [4, 3], [5, 1])
    )
    for op, arguments in [
        (OPS.sort_groups, (index, 4)),
        (OPS.group_sum, (rows, index, layout, True)),
        (OPS.group_gather, (values, index, None, False)),
        (OPS.group_max, (rows, index, layout)),
        (OPS.route_to_winners, (values, index, OPS.group_max(rows, index, layout)[1])),
        (OPS.sparse_product, (rows, index[:, None], None, weights, 4)),
        (OPS.term_dots, (rows, values, None, index[:, None])),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
