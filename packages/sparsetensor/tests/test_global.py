"""Global pooling, broadcasts and instance norm."""

import pytest
import torch

import geomops.sparsetensor as ME
from geomops.sparsetensor import reference

POOLS = {"sum": ME.MinkowskiGlobalSumPooling, "mean": ME.MinkowskiGlobalAvgPooling, "max": ME.MinkowskiGlobalMaxPooling}
BROADCASTS = {
    ME.MinkowskiBroadcast: lambda own, pooled: pooled,
    ME.MinkowskiBroadcastAddition: torch.add,
    ME.MinkowskiBroadcastMultiplication: torch.mul,
    ME.MinkowskiBroadcastConcatenation: lambda own, pooled: torch.cat([own, pooled], 1),
}


@pytest.mark.parametrize("how", POOLS)
@pytest.mark.parametrize(("count", "channels"), [(0, 3), (1, 1), (2000, 3), (900, 80)])
def test_pooling(how, count, channels, scattered, float_dtype, assert_same_function):
    x = scattered(count, channels, dtype=float_dtype, extent=9, samples=(7, 0, 2))
    pooled = POOLS[how](dimension=3)(x)
    assert (type(pooled), pooled.dtype, pooled.tensor_stride) == (ME.SparseTensor, float_dtype, [0, 0, 0])
    assert pooled.C.tolist() == [[batch, 0, 0, 0] for batch in x.C[:, 0].unique().tolist()]
    assert_same_function(pooled.F, lambda wide: reference.global_pool(x.C, wide, how), x.F)


@pytest.mark.parametrize("mode", [each for each in ME.PoolingMode if "GLOBAL" in each.name], ids=lambda mode: mode.name)
def test_only_a_modes_reduction_counts(mode, on_line):
    assert ME.MinkowskiGlobalPooling(mode)(on_line()).F.item() == {"SUM": 10, "AVG": 2.5, "MAX": 4}[mode.name[7:10]]


def test_a_maximum_keeps_nan_and_negative_infinity(on_line):
    pool = ME.MinkowskiGlobalMaxPooling()
    values = torch.arange(3000.0).index_fill(0, torch.tensor(1500), torch.nan).tolist()
    assert pool(on_line(range(3000), values)).F.isnan().all()
    assert pool(on_line([0, 1], [-torch.inf] * 2)).F.item() == -torch.inf


@pytest.mark.parametrize("how", POOLS)
def test_results_from_one_input_share_a_key_and_an_emptied_sample_gives_zero(how, scattered_field):
    field = scattered_field()
    x, pool = field.sparse(), POOLS[how]()
    pruned = ME.MinkowskiPruning()(x, x.C[:, 0] != 3)
    strided = ME.MinkowskiMaxPooling(2, 2, dimension=3)(pruned)
    assert len({pool(each).coordinate_map_key for each in (field, x, pruned, strided)}) == 1
    assert torch.equal(pool(pruned).F[2], torch.zeros_like(x.F[0]))
    torch.testing.assert_close(pool(pruned).F[:2], pool(x).F[:2])


@pytest.mark.parametrize("layer", BROADCASTS, ids=lambda layer: layer.__name__)
@pytest.mark.parametrize("count", [0, 200])
def test_broadcasts(layer, count, scattered, assert_same_function):
    x = scattered(count)
    pooled = ME.MinkowskiGlobalMaxPooling()(x).detach().requires_grad_()
    rows = x.C[:, 0].unique(return_inverse=True)[1]
    result = layer(dimension=3)(x, pooled)
    assert (type(result), result.coordinate_key) == (type(x), x.coordinate_key)
    assert_same_function(result.F, lambda own, wide: BROADCASTS[layer](own, wide[rows]), x.F, pooled.F)


def test_a_broadcast_matches_samples_by_batch_index(scattered_tensor):
    x = scattered_tensor(samples=(1, 4))
    pooled = ME.MinkowskiGlobalPooling()(scattered_tensor(samples=range(5), manager=x.coordinate_manager))
    assert torch.equal(ME.MinkowskiBroadcast()(x, pooled).F, pooled.F[x.C[:, 0].long()])


@pytest.mark.parametrize("layer", [ME.MinkowskiBroadcast, ME.MinkowskiBroadcastConcatenation])
def test_a_copy_may_come_from_any_tensor_with_a_row_for_each_sample(layer, scattered, device, assert_same_function):
    x, coordinates = scattered(30, samples=(0, 3)), torch.IntTensor([[3, 8], [1, 0], [0, -4]])
    other = ME.SparseTensor(torch.randn(3, 2).double(), coordinates, 4, requires_grad=True, device=device)
    rows = torch.where(x.C[:, 0] == 3, 0, 2)
    assert_same_function(layer()(x, other).F, lambda own, wide: BROADCASTS[layer](own, wide[rows]), x.F, other.F)


def test_bad_calls_are_named(scattered_tensor):
    x, pool, add = scattered_tensor(), ME.MinkowskiGlobalPooling(), ME.MinkowskiBroadcastAddition()
    for message, call in [
        ("no row for sample 3", lambda: add(x, pool(scattered_tensor(samples=(0, 1), manager=x.coordinate_manager)))),
        ("global pooling", lambda: add(x, x)),
        ("several rows for a sample", lambda: ME.MinkowskiBroadcast()(x, x)),
        ("no row for sample 1", lambda: ME.MinkowskiBroadcast()(x, pool(scattered_tensor(samples=(0, 3))))),
        ("managers", lambda: add(x, pool(scattered_tensor()))),
        ("6 channels", lambda: add(x, pool(ME.cat(x, x)))),
        ("3 channels, expected 4", lambda: ME.MinkowskiInstanceNorm(4)(x)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="input is a Tensor"):
        pool(x.F)


@pytest.mark.parametrize("count", [0, 300])
def test_instance_norm(count, scattered, float_dtype, device, assert_same_function):
    x, norm = scattered(count, dtype=float_dtype), ME.MinkowskiInstanceNorm(3, dimension=3).to(device, float_dtype)
    assert (norm.weight.tolist(), norm.bias.tolist()) == ([[1, 1, 1]], [[0, 0, 0]])
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    assert norm(x).dtype == float_dtype
    assert_same_function(norm(x).F, lambda *wide: reference.instance_norm(x.C, *wide), x.F, norm.weight, norm.bias)


def test_instance_norm_of_one_row_and_of_rows_far_from_zero(on_line, device, assert_matches):
    norm = ME.MinkowskiInstanceNorm(1).to(device)
    assert norm(on_line([0], [5])).F.item() == 0
    assert_matches(norm(on_line([0, 1], [1e6 - 1, 1e6 + 1])).F, [[-1.0], [1.0]])
