"""Reading tensors, the 16-bit types, and loops over rows."""

import pytest
import torch

SHORT = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize(
    "name", ["float16", "bfloat16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool"]
)
def test_a_view_is_read_as_it_is(probe, name, device):
    view = torch.zeros(4, 5, 6, dtype=getattr(torch, name), device=device).permute(2, 0, 1)[1::2, 1:]
    assert probe.describe(view) == (name, list(view.shape), list(view.stride()), view.data_ptr())


def test_other_dtypes_are_refused_by_name(probe, device):
    real, other = (torch.zeros(2, 2, dtype=dtype, device=device) for dtype in (torch.float32, torch.complex64))
    with pytest.raises(ValueError, match="matrix is an unsupported dtype, expected float16"):
        probe.convert(other, real)
    with pytest.raises(ValueError, match="result would have an unsupported dtype"):
        probe.convert(real, other)


def test_too_many_axes_are_refused(probe):
    with pytest.raises(ValueError, match="9 axes"):
        probe.describe(torch.zeros([1] * 9))


def test_a_tensor_without_memory_is_refused(probe):
    freed = torch.zeros(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        probe.describe(freed)


def test_mixed_devices_are_refused(probe, cuda):
    with pytest.raises(RuntimeError, match="like is on cpu, expected the same device as matrix, cuda:0"):
        probe.convert(torch.zeros(2, 2, device=cuda), torch.zeros(1))


def test_a_build_without_cuda_says_how_to_get_it(cpu_only_probe, cuda):
    with pytest.raises(RuntimeError, match=r"built without CUDA.*GEOMOPS_CUDA=1"):
        cpu_only_probe.describe(torch.zeros(1, device=cuda))


def test_tensors_and_streams_are_found_without_dlpack(probe, device, run_python):
    """As under older versions of torch. A graph replays only what went to the current stream."""
    result = run_python(f"""
        import importlib.util, torch
        torch.Tensor.__dlpack_c_exchange_api__ = None
        probe = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_native", {probe.__file__!r}))
        probe.__spec__.loader.exec_module(probe)
        view = torch.zeros(5, 9, device="{device}")[1:, ::2].t()
        assert probe.describe(view) == ("float32", [5, 4], [2, 9], view.data_ptr())
        if view.is_cuda:
            probe.convert(view, view)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                copy = probe.convert(view, view)
            view.normal_()
            graph.replay()
            assert torch.equal(copy, view)
    """)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("dtype", SHORT, ids=str)
def test_every_16_bit_value_widens_exactly(probe, dtype, device):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(-1, 64)
    wide = probe.convert(values, values.float())
    torch.testing.assert_close(wide, values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", SHORT, ids=str)
def test_narrowing_rounds_as_torch_does(probe, dtype, device):
    # Every pattern of the top 20 bits, with the rest at and around a tie.
    top = torch.arange(-(2**19), 2**19, dtype=torch.int32, device=device)[:, None] << 12
    values = (top + torch.tensor([0, 1, 0x800, 0xFFF], dtype=torch.int32, device=device)).view(torch.float32)
    expected = values.to(dtype)
    torch.testing.assert_close(probe.convert(values, expected), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [0, 1, 3, 8, 17, 131, 256, 520, 1031])
@pytest.mark.parametrize("rows", [0, 1, 517])
def test_map_rows_covers_any_width_and_strides(probe, rows, width, device):
    matrix = torch.randn(rows, width + 8, device=device)
    for view in (matrix[:, 8:], matrix[:, 1:-7], matrix[:, 8:].t().contiguous().t()):
        assert torch.equal(probe.convert(view, view), view)
