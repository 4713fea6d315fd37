"""Every function of torch_scatter compiles under `torch.jit.script`, and then does what it does in Python."""

import inspect
import io

import pytest
import torch

import geomops.scatter
from geomops.scatter import broadcast, scatter, scatter_max

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")

NAMES = [name for name in geomops.scatter.__all__ if name.startswith(("scatter", "segment", "gather"))]


def arguments(name, device):
    """Five rows and five groups, so that every function takes them."""
    structure = {"indptr": [0, 1, 1, 3, 4, 5]} if "csr" in name else {"index": [0, 0, 1, 3, 4]}
    given = {key: torch.tensor(value, device=device) for key, value in structure.items()}
    return given | ({"dim": 0} if name.startswith("scatter") else {})


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("name", NAMES)
def test_results_gradients_and_out(name, device, with_gradient):
    function, given = getattr(geomops.scatter, name), arguments(name, device)
    scripted, (src, old) = torch.jit.script(function), torch.rand(2, 5, 3, device=device)
    for _ in range(3):  # the compiler optimises a function after it has run
        torch.testing.assert_close(scripted(src, **given), function(src, **given))
        ours, expected = (with_gradient(lambda x, f=f: first(f(x, **given)), src) for f in (scripted, function))
        torch.testing.assert_close(ours, expected)
    if "out" in inspect.signature(function).parameters:
        out = old.clone()
        assert first(scripted(src, **given, out=out)) is out
        torch.testing.assert_close(out, first(function(src, **given, out=old)))


def test_broadcast(random_problem, values):
    scripted = torch.jit.script(broadcast)
    for seed in range(20):
        shape, dim, index = random_problem(seed)
        assert torch.equal(scripted(index, values(*shape), dim), broadcast(index, values(*shape), dim))


class InPlace(torch.nn.Module):
    def forward(self, src, index):
        out = torch.ones(2, dtype=src.dtype, device=src.device)
        before = out * 2
        scatter(src, index, out=out)  # its result is unused, but it must run, and between the other two lines
        after = out * 2
        scatter_max(src * 10, index, out=out)[0].add_(1)
        return torch.stack([before, after, out * 2])


def test_the_compiler_knows_that_out_is_written_and_returned(device):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(InPlace()), file)
    file.seek(0)
    loaded, src, index = torch.jit.load(file), torch.tensor([1.0, 2, 3], device=device), torch.tensor([0, 0, 1])
    for model in [loaded] * 3 + [torch.jit.freeze(loaded.eval())] * 3:
        assert model(src, index.to(device)).tolist() == [[2, 2], [8, 8], [42, 62]]


def test_an_error_keeps_its_words():
    with pytest.raises((RuntimeError, ValueError), match="reduce is 'median'"):
        torch.jit.script(scatter)(torch.ones(1), torch.tensor([0]), reduce="median")
