"""Two processes with synchronised batch norm train as one does on the joined batch. Run as a script, this is one."""

import copy
import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

import geomops.sparsetensor as ME
from geomops.sparsetensor.modules.resnet_block import BasicBlock

ROWS = {"uneven": (60, 23), "one row": (1, 40), "one empty": (50, 0), "both empty": (0, 0)}
CHANNELS = 4


def _model():
    torch.manual_seed(0)
    return nn.Sequential(
        ME.MinkowskiConvolution(CHANNELS, 6, 3, dimension=2),
        ME.MinkowskiBatchNorm(6, momentum=None),
        BasicBlock(6, 6, dimension=2),
        ME.MinkowskiBatchNorm(6, eps=0.1, affine=False),
        ME.MinkowskiBatchNorm(6, track_running_stats=False),
    ).double()


def _sample(rank, rows):
    generator = torch.Generator().manual_seed(rank)
    cells = torch.randperm(100, generator=generator)[:rows]
    coordinates = torch.stack([cells * 0 + rank, cells % 10, cells // 10], 1).int()
    return torch.randn(rows, CHANNELS, generator=generator).double() + rank, coordinates


def _train(model, features, coordinates, scale, device="cpu"):
    """The results of two steps. DistributedDataParallel takes the mean of the gradients, which `scale` undoes."""
    features = features.to(device).requires_grad_()
    for _ in range(2):
        out = model(ME.SparseTensor(features, coordinates.to(device))).F
        (out.sin().sum() * scale).backward()
    shared = [*(each.grad for each in model.parameters()), *model.buffers()]
    return {"out": out.detach(), "grad": features.grad / scale, "shared": shared}


def _worker(rank, device, folder):
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(minutes=2))
    results = {}
    for case, rows in ROWS.items():
        model = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(_model()).to(device)
        results[case] = _train(nn.parallel.DistributedDataParallel(model), *_sample(rank, rows[rank]), 2, device)

    norm, x = ME.MinkowskiSyncBatchNorm(CHANNELS).to(device), ME.SparseTensor(*_sample(rank, 30), device=device)
    results["half"] = norm(x.to(torch.bfloat16)).F.detach()
    if rank == 0:  # neither of these may wait for the other process
        results["eval"] = ME.MinkowskiSyncBatchNorm(CHANNELS).to(device).double().eval()(x).F.detach()
    groups = [distributed.new_group([each]) for each in range(2)]
    results["alone"] = ME.MinkowskiSyncBatchNorm(CHANNELS, process_group=groups[rank]).to(device).double()(x).F.detach()
    torch.save(results, folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")
def test_two_processes(device, assert_matches, tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [
        subprocess.Popen([sys.executable, __file__, str(rank), device.type, tmp_path], env=environment)
        for rank in range(2)
    ]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]

    for case, rows in ROWS.items():
        joined = map(torch.cat, zip(*(_sample(rank, rows[rank]) for rank in range(2)), strict=True))
        expected = _train(_model(), *joined, 1)
        for name in ("out", "grad"):
            assert_matches(torch.cat([each[case][name] for each in ranks]), expected[name], 1e-9)
        # With no rows anywhere, torch's CUDA kernels still move the running statistics.
        for each in ranks if any(rows) or device.type == "cpu" else ():
            for actual, wanted in zip(each[case]["shared"], expected["shared"], strict=True):
                assert_matches(actual, wanted, 1e-9)

    samples = [_sample(rank, 30)[0] for rank in range(2)]
    plain = nn.BatchNorm1d(CHANNELS).double()
    assert_matches(ranks[0]["eval"], plain.eval()(samples[0]))
    assert ranks[0]["half"].dtype == torch.bfloat16
    assert_matches(torch.cat([each["half"] for each in ranks]), plain.train()(torch.cat(samples)))
    for each, sample in zip(ranks, samples, strict=True):
        assert_matches(each["alone"], plain(sample))


def test_one_process_needs_no_group(device, assert_matches):
    x = ME.SparseTensor(*_sample(0, 30), device=device)
    plain, ours = (kind(CHANNELS).to(device).double() for kind in (ME.MinkowskiBatchNorm, ME.MinkowskiSyncBatchNorm))
    assert isinstance(ours, ME.MinkowskiBatchNorm)
    assert_matches(ours(x).F, plain(x).F)
    torch.testing.assert_close(copy.deepcopy(ours).state_dict(), plain.state_dict())


def test_converting_keeps_parameters_buffers_and_modes():
    model = _model()
    model.append(model[1])
    model[2].norm1.eval().requires_grad_(False)
    before, group = model.state_dict(keep_vars=True), object()
    assert ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(model, group) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    norms = [each for each in model.modules() if isinstance(each, ME.MinkowskiBatchNorm)]
    assert {(type(each), each.bn.process_group) for each in norms} == {(ME.MinkowskiSyncBatchNorm, group)}
    assert (model[2].norm1.bn.training, model[2].norm2.bn.training) == (False, True)
    assert (model[1].bn.momentum, model[3].bn.eps) == (None, 0.1)
    alone = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(ME.MinkowskiBatchNorm(3))
    assert type(alone) is ME.MinkowskiSyncBatchNorm


if __name__ == "__main__":
    _worker(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
