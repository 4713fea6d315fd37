"""The GPU as other machines have it: in part, or beside a second one."""

import pytest

IN_A_GREEN_CONTEXT = """
    import faulthandler, torch
    from geomops import scatter, sparsetensor as ME

    faulthandler.dump_traceback_later(60, exit=True)  # blocks that wait for absent ones would never end
    cells = torch.randint(60, (300_000, 4), dtype=torch.int32, device="cuda")
    features, index = torch.randn(300_000, 64, device="cuda"), cells[:, 0].long() * 60 + cells[:, 1]
    layer = ME.MinkowskiConvolution(64, 64, 3, 2, dimension=3).cuda()

    def results():
        x = layer(ME.SparseTensor(features, cells))
        return x.C, x.F.detach(), *scatter.dynamic_scatter(features, cells)

    whole = results()
    torch.cuda.synchronize()
    context = torch.cuda.GreenContext.create(num_sms=16, device_id=0)
    context.set_context()
    if not CAPTURES:
        torch.testing.assert_close(results(), whole, rtol=0, atol=0)
    else:
        expected, graph = scatter.Groups(index, 3600).inverse, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=context.Stream()):
            captured = scatter.Groups(index, 3600).inverse
        graph.replay()
        assert torch.equal(captured, expected)
    context.pop_context()
"""


@pytest.mark.parametrize("captures", [False, True], ids=["eager", "in a graph"])
def test_sixteen_multiprocessors_give_the_same_results(cuda, run_python, captures):
    if not hasattr(pytest.importorskip("torch.cuda.green_contexts").GreenContext, "Stream"):
        pytest.skip("needs a torch whose green contexts have streams")
    result = run_python(IN_A_GREEN_CONTEXT.replace("CAPTURES", str(captures)))
    assert result.returncode == 0, result.stderr


def test_the_device_is_switched_when_only_torch_has_another_current(cuda, run_python):
    result = run_python("""
        import contextlib, torch
        from geomops import scatter

        src, index, switched = torch.ones(2, device="cuda:0"), torch.zeros(2, dtype=torch.int64, device="cuda:0"), []
        torch.cuda.device_count, torch.cuda.current_device = lambda: 2, lambda: 1
        torch.cuda.device = lambda index: switched.append(index) or contextlib.nullcontext()
        scatter.scatter_mean(src, index, dim_size=1)
        assert switched == [0]
    """)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("allocator", ["backend:native", "backend:cudaMallocAsync", "expandable_segments:True"])
@pytest.mark.parametrize("shortcuts", [True, False], ids=["shortcuts", "public ways"])
def test_memory_comes_from_torch_and_goes_back(cuda, run_python, allocator, shortcuts):
    result = run_python(f"""
        import os
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = {allocator!r}
        import torch
        from geomops import sparsetensor as ME

        if not {shortcuts}:
            ME._native.allocate_with(None, None, None)
        table = ME.NeighbourTable(torch.arange(4096, device="cuda")[None], 4096)
        features, weight = torch.randn(4096, 1024, device="cuda"), torch.eye(1024, device="cuda")[None]
        side, before = torch.cuda.Stream(), torch.cuda.memory_allocated()
        side.wait_stream(torch.cuda.current_stream())
        torch.cuda.reset_peak_memory_stats()
        with torch.cuda.stream(side):
            out = ME.convolve(features, weight, table)
            torch.cuda.synchronize()
            assert torch.cuda.max_memory_allocated() - before >= out.nbytes + weight.nbytes
            assert torch.cuda.memory_allocated() - before == out.nbytes
            torch.testing.assert_close(out, features)
        try:
            ME.convolve(features, weight[:, :, :1].expand(1, 1024, 1 << 28), table)
        except torch.OutOfMemoryError:
            print("refused")
    """)
    assert result.stdout.split() == ["refused"], result.stderr
