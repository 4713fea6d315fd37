"""Small tensors and fields for the tests of this package."""

import pytest
import torch

import geomops.sparsetensor as ME


@pytest.fixture(autouse=True)
def _separate_managers():
    yield
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER)
    ME.clear_global_coordinate_manager()


@pytest.fixture
def on_line(device):
    """Makes one sample in 1-D with one channel: by default, the features 1, 2, 3, 4 at -1, 0, 1, 3."""

    def make(positions=(-1, 0, 1, 3), values=(1, 2, 3, 4), dtype=torch.float32, **options):
        coordinates = torch.tensor([[0, each] for each in positions], dtype=torch.int32).view(-1, 2)
        return ME.SparseTensor(torch.tensor(values, dtype=dtype).view(-1, 1), coordinates, device=device, **options)

    return make


@pytest.fixture
def scattered_points(device):
    """Makes float64 points on both sides of 0, in shuffled samples whose batch indices have a gap."""

    def make(count=200, dimension=3, extent=4, samples=(0, 1, 3)):
        batch = torch.tensor(samples)[torch.randint(len(samples), [count, 1])]
        return torch.cat([batch, (torch.rand(count, dimension, dtype=torch.float64) * 2 - 1) * extent], 1).to(device)

    return make


@pytest.fixture
def scattered_tensor(scattered_points, device):
    """Makes a sparse tensor of about `count` rows on such points, whose features are a leaf that needs a gradient."""

    def make(count=200, channels=3, dimension=3, stride=1, dtype=torch.float64, manager=None, **options):
        coordinates = scattered_points(count, dimension, **options).floor().int()
        coordinates[:, 1:] *= stride
        features = torch.randn(count, channels, device=device).to(dtype)
        return ME.SparseTensor(features, coordinates, stride, coordinate_manager=manager, requires_grad=True)

    return make


@pytest.fixture
def scattered_field(scattered_points, device):
    """Makes a field on such points, whose features are a leaf that needs a gradient."""

    def make(count=200, channels=3, dimension=3, dtype=torch.float64, **options):
        features = torch.randn(count, channels, device=device).to(dtype)
        return ME.TensorField(features, scattered_points(count, dimension, **options), requires_grad=True)

    return make


@pytest.fixture(params=["tensor", "field"])
def scattered(request, scattered_tensor, scattered_field):
    """Each of the two above."""
    return scattered_tensor if request.param == "tensor" else scattered_field


@pytest.fixture(scope="session")
def assert_same_function(assert_matches):
    """Checks `actual`, a result of the leaves `inputs`, and its gradients against `formula` of them in float64."""

    def check(actual, formula, *inputs, tolerance=None):
        wide = [each.detach().double().requires_grad_() for each in inputs]
        expected = formula(*wide)
        assert_matches(actual, expected, tolerance)
        grad = torch.randn(expected.shape[::-1], device=actual.device).to(actual.dtype)
        grad = grad.permute(*reversed(range(grad.dim())))  # so that it is not contiguous
        gradients = torch.autograd.grad(actual, inputs, grad, materialize_grads=True)
        expected_gradients = torch.autograd.grad(expected, wide, grad.double(), materialize_grads=True)
        for pair in zip(gradients, expected_gradients, strict=True):
            assert_matches(*pair, tolerance)

    return check
