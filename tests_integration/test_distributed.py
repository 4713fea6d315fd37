"""Two processes under DistributedDataParallel have the gradients of one process on the joined batch."""

import datetime
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

from geomops import correlation, graphconv, scatter, spc
from geomops import sparsetensor as ME

LEVEL, WIDTH = 3, 4
# The sizes of the clouds that each process gets, step after step.
STEPS = [([90, 40], [150]), ([70, 60], []), ([], [80]), ([0], [50, 0, 30])]


class FivePackages(nn.Module):
    """Pools points into an octree's leaves, and takes those through each package in turn. Gives a loss."""

    def __init__(self):
        super().__init__()
        vectors = torch.cartesian_prod(*[torch.tensor([-1, 0, 1], dtype=torch.int16)] * 3)
        self.embed = nn.Linear(3, WIDTH)
        self.on_the_octree = spc.Conv3d(WIDTH, WIDTH, vectors)
        self.on_the_graph = graphconv.GraphConv(WIDTH, WIDTH)
        self.on_the_voxels = nn.Sequential(
            ME.MinkowskiConvolution(WIDTH, WIDTH, 3, 2, dimension=3),
            ME.MinkowskiBatchNorm(WIDTH),
            ME.modules.resnet_block.BasicBlock(WIDTH, WIDTH, dimension=3),
            ME.MinkowskiConvolutionTranspose(WIDTH, WIDTH, 2, 2, dimension=3),
            ME.MinkowskiBatchNorm(WIDTH),
        )

    def forward(self, points, sizes):
        cells = spc.quantize_points(points, LEVEL)
        sample = torch.repeat_interleave(torch.tensor(sizes, dtype=torch.int64))
        groups = scatter.Groups(torch.stack([sample, spc.points_to_morton(cells)], 1))
        hidden = groups.reduce(self.embed(points), "mean")

        octrees = [spc.unbatched_points_to_octree(each, LEVEL) for each in (cells.split(sizes) if sizes else [cells])]
        lengths = torch.tensor([len(each) for each in octrees], dtype=torch.int32)
        tree = spc.Spc(torch.cat(octrees), lengths, LEVEL)
        hidden = self.on_the_octree(**tree.to_dict(), level=LEVEL, input=hidden)[0].tanh()

        sample, morton = groups.keys.unbind(1)
        follows = (sample[1:] == sample[:-1]).nonzero()
        hidden = self.on_the_graph(hidden, torch.cat([follows, follows + 1], 1))

        voxels = ME.SparseTensor(hidden, torch.cat([sample[:, None], spc.morton_to_points(morton)], 1).int())
        grids = self.on_the_voxels(voxels).dense([len(sizes), WIDTH, *[2**LEVEL] * 3])[0]
        return correlation.Correlation()(grids[..., :4].sum(4), grids[..., 4:].sum(4)).sin().sum()


def seeded_model():
    torch.manual_seed(0)
    model = FivePackages().double()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


def train(model, ranks):
    """Each step's gradients, and the state at the end, for the clouds of `ranks` together."""
    record, generator = [], torch.Generator().manual_seed(1)
    for step in STEPS:
        points = [torch.rand(sum(sizes), 3, dtype=torch.float64, generator=generator) * 2 - 1 for sizes in step]
        model.zero_grad()
        loss = model(torch.cat([points[rank] for rank in ranks]), [size for rank in ranks for size in step[rank]])
        (loss / len(ranks)).backward()  # DistributedDataParallel averages
        record += [parameter.grad.clone() for parameter in model.parameters()]
    return record + list(model.state_dict().values())


def work(rank, folder):
    early = seeded_model()
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(minutes=2))
    # Some trainers build the model before the process group, and some after.
    model = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(early.to("cpu") if rank == 0 else seeded_model())
    torch.save(train(nn.parallel.DistributedDataParallel(ME.fuse(model)), [rank]), folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")
def test_two_processes_match_one(tmp_path, monkeypatch, assert_matches):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    workers = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path]) for rank in range(2)]
    try:
        expected = train(seeded_model(), [0, 1])
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert all(each.abs().max() > 0 for each in expected)
    for rank in range(2):
        for actual, one in zip(torch.load(tmp_path / f"{rank}.pt"), expected, strict=True):
            assert actual.dtype == one.dtype
            assert_matches(actual, one, 1e-9)


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
