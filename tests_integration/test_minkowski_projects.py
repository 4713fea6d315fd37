"""Small networks in the styles of MinkowskiEngine projects, written against its import name, learn generated scenes."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import MinkowskiEngine as ME
import MinkowskiEngine.MinkowskiFunctional as MF
from MinkowskiEngine.MinkowskiKernelGenerator import KernelGenerator
from MinkowskiEngine.modules.resnet_block import BasicBlock

precisions = pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])


def unit(kind, in_channels, out_channels, size, stride=1):
    convolution = kind(in_channels, out_channels, kernel_size=size, stride=stride, dimension=3)
    return nn.Sequential(convolution, ME.MinkowskiBatchNorm(out_channels), ME.MinkowskiELU())


def fit(model, loss_of, steps, device, autocast=False):
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = loss_of()
        loss.backward()
        assert all(each.grad is not None and each.grad.isfinite().all() for each in model.parameters())
        optimizer.step()


def surface(shape, count, radius):
    """Points on a ball, a box, a disc or a tube."""
    points = torch.randn(count, 3)
    across = points[:, :2].norm(dim=1, keepdim=True)
    shapes = {
        "ball": points / points.norm(dim=1, keepdim=True),
        "box": points / points.abs().amax(1, keepdim=True),
        "disc": points / across * torch.rand(count, 1).sqrt() * torch.tensor([1, 1, 0]),
        "tube": torch.cat([points[:, :2] / across, torch.rand(count, 1) * 2 - 1], 1),
    }
    return shapes[shape] * radius


def floor(count, half_width):
    return (torch.rand(count, 3) * 2 - 1) * torch.tensor([half_width, half_width, 0])


def voxelized(clouds, device):
    coordinates = ME.utils.batched_coordinates([ME.utils.sparse_quantize(each) for each in clouds])
    return ME.SparseTensor(torch.ones(len(coordinates), 1), coordinates, device=device)


class Detector(nn.Module):
    """Scores sites at stride 4, grows them to stride 2, adds the encoder's map there, and keeps the sites whose
    interpolated score passes. Each of those says whether it is near an object's centre."""

    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(unit(ME.MinkowskiConvolution, 1, 8, 3), ME.MinkowskiMaxPooling(2, 2, dimension=3))
        self.coarse = nn.Sequential(unit(ME.MinkowskiConvolution, 8, 16, 3, 2), BasicBlock(16, 16, dimension=3))
        self.score = ME.MinkowskiConvolution(16, 1, kernel_size=1, bias=True, dimension=3)
        self.up = unit(ME.MinkowskiGenerativeConvolutionTranspose, 16, 8, 2, 2)
        self.prune = ME.MinkowskiPruning()
        self.head = nn.Sequential(
            unit(ME.MinkowskiConvolution, 8, 16, 3), ME.MinkowskiInstanceNorm(16), ME.MinkowskiLinear(16, 1)
        )

    def forward(self, x, thresholds):
        fine = self.fine(x)
        coarse = self.coarse(fine)
        scores, grown = self.score(coarse), fine + self.up(coarse)
        with torch.no_grad():
            keep = scores.features_at_coordinates(grown.C.float())[:, 0] > thresholds[grown.C[:, 0].long()]
        return scores, grown, self.head(self.prune(grown, keep))


class Rooms:
    """Two floors, with a ball on each."""

    def __init__(self, device):
        self.centres = torch.tensor([[-6.0, 5, 5], [7, -2, 5]], device=device)
        self.clouds = [torch.cat([floor(900, 14), surface("ball", 300, 4) + each]) for each in self.centres.cpu()]
        self.device = device

    def near(self, x, radius):
        return (x.C[:, 1:] + x.tensor_stride[0] / 2 - self.centres[x.C[:, 0].long()]).norm(dim=1) < radius

    def run(self, model, thresholds):
        return model(voxelized(self.clouds, self.device), torch.tensor(thresholds, device=self.device))

    def loss(self, model, thresholds):
        scores, _, found = self.run(model, thresholds)
        return sum(
            MF.binary_cross_entropy_with_logits(x.float(), self.near(x, radius)[:, None].float(), reduction="sum")
            for x, radius in ((scores, 8), (found, 4))
        )


@precisions
def test_a_detection_neck_finds_the_objects(autocast, device):
    rooms, model = Rooms(device), Detector()
    fit(model, lambda: rooms.loss(model, [-1.0, -1.0]), 60, device, autocast)
    _, grown, found = rooms.run(model, [-1.0, -1.0])
    assert len(found) < len(grown) / 2
    for batch in range(2):
        wanted = grown.C[rooms.near(grown, 4) & (grown.C[:, 0] == batch), 1:]
        given = found.coordinates_at(batch)[found.features_at(batch)[:, 0] > 0]
        wanted, given = ({*map(tuple, each.tolist())} for each in (wanted, given))
        assert len(wanted & given) > 0.8 * len(wanted | given)


@pytest.mark.parametrize("thresholds", [[-torch.inf, torch.inf], [torch.inf, torch.inf]], ids=["one", "all"])
def test_training_goes_on_when_pruning_empties_samples(thresholds, device):
    rooms, model = Rooms(device), Detector().to(device)
    before = rooms.loss(model, thresholds)
    fit(model, lambda: rooms.loss(model, thresholds), 10, device)
    assert rooms.loss(model, thresholds) < before / 2
    found = rooms.run(model, thresholds)[2]
    assert [len(each) > 0 for each in found.decomposed_features] == [each < 0 for each in thresholds]
    assert all(each.isfinite().all() for each in model.state_dict().values())


class SqueezeAndExcite(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gate = nn.Sequential(
            ME.MinkowskiGlobalPooling(),
            ME.MinkowskiLinear(channels, channels // 2),
            ME.MinkowskiReLU(inplace=True),
            ME.MinkowskiLinear(channels // 2, channels),
            ME.MinkowskiSigmoid(),
        )
        self.multiply = ME.MinkowskiBroadcastMultiplication()
        self.body = unit(ME.MinkowskiConvolution, channels, channels, 3)

    def forward(self, x):
        out = self.body(x)
        out = self.multiply(out, self.gate(out))
        out += x
        return MF.relu(out)


@precisions
def test_a_squeeze_and_excitation_encoder_tells_shapes_apart(autocast, device):
    shapes = ["ball", "box", "disc", "tube"]
    clouds = [surface(shape, 300, radius) for radius in (3, 4) for shape in shapes]
    labels = torch.arange(len(clouds), device=device) % len(shapes)
    model = nn.Sequential(
        unit(ME.MinkowskiConvolution, 1, 8, 3),
        SqueezeAndExcite(8),
        unit(ME.MinkowskiConvolution, 8, 16, 2, 2),
        SqueezeAndExcite(16),
        ME.MinkowskiStackCat(ME.MinkowskiGlobalAvgPooling(), ME.MinkowskiGlobalMaxPooling()),
        ME.MinkowskiLinear(32, len(shapes)),
        ME.MinkowskiToFeature(),
    )
    fit(model, lambda: functional.cross_entropy(model(voxelized(clouds, device)), labels), 40, device, autocast)
    assert torch.equal(model.eval()(voxelized(clouds, device)).argmax(1), labels)


class PointVoxelNet(ME.MinkowskiNetwork):
    """Labels points from two views of their surroundings: a U-Net's cells, and a convolution of their splats."""

    def __init__(self):
        super().__init__(D=3)
        self.embed = nn.Sequential(ME.MinkowskiLinear(1, 8), ME.MinkowskiBatchNorm(8), ME.MinkowskiLeakyReLU())
        self.down = nn.Sequential(unit(ME.MinkowskiConvolution, 8, 16, 3, 2), BasicBlock(16, 16, dimension=3))
        self.up = unit(ME.MinkowskiConvolutionTranspose, 16, 8, 2, 2)
        self.smooth = ME.MinkowskiChannelwiseConvolution(8, kernel_size=3, dimension=3)
        self.head = ME.MinkowskiLinear(40, 3)

    def forward(self, field):
        points = self.embed(field)
        coarse = self.down(points.sparse())
        views = self.up(coarse).cat_slice(points), coarse.slice(points), self.smooth(points.splat()).interpolate(points)
        return self.head(ME.cat(views))


@precisions
def test_a_point_voxel_network_labels_points(autocast, device):
    def scene(side):
        ball, box = (
            surface("ball", 200, 3) + torch.tensor([side, 0, 6]),
            surface("box", 200, 2) + torch.tensor([-side, 2, 6]),
        )
        # The features are noise, so only the geometry can tell the three apart.
        return torch.cat([floor(200, 6), ball, box]), torch.randn(600, 1), torch.arange(600) // 200

    points, features, labels = ME.utils.batch_sparse_collate([scene(5), scene(-4)], dtype=torch.float32)
    model, labels = PointVoxelNet(), labels.to(device)

    def predict():
        return model(ME.TensorField(features, points, device=device))

    fit(model, lambda: MF.cross_entropy(predict(), labels), 40, device, autocast)
    assert (predict().F.argmax(1) == labels).float().mean() > 0.98


class Attention(nn.Module):
    """Attention over each site's neighbours, from the pairs of a kernel map."""

    def __init__(self, channels):
        super().__init__()
        self.generator = KernelGenerator(kernel_size=3, dimension=3)
        self.taps = nn.Parameter(torch.randn(self.generator.kernel_volume, channels))
        self.query, self.value = (ME.MinkowskiLinear(channels, channels) for _ in range(2))

    def forward(self, x):
        manager, generator = x.coordinate_manager, self.generator
        key = manager.stride(x.coordinate_key, generator.kernel_stride)
        kind, offsets, volume = generator.get_kernel(x.tensor_stride, False)
        pairs = manager.kernel_map(x.coordinate_key, key, 1, 3, region_type=kind, region_offset=offsets)
        for tap, rows in pairs.items():
            rows[0] = rows[0] * volume + tap
        packed, targets = torch.cat(list(pairs.values()), 1)
        scores = functional.cosine_similarity(self.query(x).F[targets], self.taps[packed % volume])
        out = ME.MinkowskiSPMMFunction().apply(targets, packed // volume, scores, (len(x), len(x)), self.value(x).F)
        return ME.SparseTensor(out, coordinate_map_key=key, coordinate_manager=manager)


class PointTransformer(nn.Module):
    """Describes each point by its offset from its voxel's centroid, attends, and interpolates back to the points."""

    def __init__(self):
        super().__init__()
        self.embed, self.attend, self.head = nn.Linear(3, 15), Attention(16), nn.Linear(16, 1)

    def forward(self, field):
        x, manager, points = field.sparse(), field.coordinate_manager, field.C[:, 1:]
        voxels, rows = manager.field_to_sparse_map(field.coordinate_key, x.coordinate_key)
        centroids = ME.MinkowskiSPMMAverageFunction().apply(voxels, rows, (len(x), len(field)), points)
        shapes = ME.MinkowskiDirectMaxPoolingFunction().apply(
            rows, voxels, self.embed(points - centroids[voxels]), len(x)
        )
        x = ME.cat(x, ME.SparseTensor(shapes, coordinate_map_key=x.coordinate_key, coordinate_manager=manager))
        x = MF.relu(self.attend(x))
        out, _, queries, weights = ME.MinkowskiInterpolationFunction().apply(x.F, field.C, x.coordinate_key, manager)
        totals = torch.zeros(len(field), dtype=out.dtype, device=out.device).index_add_(0, queries, weights)
        return self.head(out / (totals[:, None] + 1e-4))[:, 0]


def test_a_point_transformer_tells_a_ball_from_a_floor(device):
    points = ME.utils.batched_coordinates([floor(300, 5), surface("ball", 300, 3)], torch.float32, device)
    model, labels = PointTransformer(), points[:, 0]

    def predict():
        return model(ME.TensorField(torch.ones(600, 1, device=device), points))

    fit(model, lambda: functional.binary_cross_entropy_with_logits(predict(), labels), 40, device)
    assert ((predict() > 0) == labels).float().mean() > 0.95


def test_a_depthwise_layer_on_a_masked_image_is_a_dense_one(device, assert_matches):
    from MinkowskiOps import to_sparse

    mask = torch.rand(2, 1, 9, 8, device=device) < 0.5
    image = torch.randn(2, 4, 9, 8, dtype=torch.float64, device=device) * mask
    layer = ME.MinkowskiDepthwiseConvolution(4, kernel_size=7, bias=True, dimension=2).to(device).double()
    weight = layer.kernel.view(7, 7, 4, 1).permute(2, 3, 1, 0)
    expected = functional.conv2d(image, weight, layer.bias[0], padding=3, groups=4) * mask
    assert_matches(layer(to_sparse(image)).dense(image.shape)[0], expected)


def test_a_codec_keeps_each_samples_best_sites(device):
    x = voxelized([surface("ball", 200, 6), surface("box", 200, 4)], device)
    down, up = unit(ME.MinkowskiConvolution, 1, 4, 2, 2), unit(ME.MinkowskiGenerativeConvolutionTranspose, 4, 1, 2, 2)
    grown = up.to(device)(down.to(device)(x))
    mask = torch.zeros(len(grown), dtype=torch.bool, device=device)
    for rows, count in zip(grown._batchwise_row_indices, (30, 50), strict=True):
        mask[rows[grown.F[rows, 0].topk(count).indices]] = True
    assert ME.MinkowskiPruning()(grown, mask).C[:, 0].tolist() == [0] * 30 + [1] * 50


def test_spawned_workers_can_collate():
    samples = [ME.utils.sparse_quantize(each, each, each[:, 0] > 0) for each in torch.randn(2, 40, 3)]
    collate = ME.utils.SparseCollation()
    (batch,) = DataLoader(samples, 2, num_workers=1, collate_fn=collate, multiprocessing_context="spawn", timeout=120)
    assert all(map(torch.equal, batch, collate(samples)))
