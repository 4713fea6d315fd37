"""The Spc class."""

import pickle

import pytest
import torch

from geomops import spc

DERIVED = ["max_level", "pyramids", "exsum", "point_hierarchies"]


@pytest.fixture
def tree(device):
    return spc.Spc(*spc.random_spc_octrees(2, 3, device))


@pytest.mark.parametrize("name", DERIVED)
def test_derived_attributes_are_kept_and_read_only(tree, name):
    assert getattr(tree, name) is getattr(tree, name)
    with pytest.raises(AttributeError):
        setattr(tree, name, None)


@pytest.mark.parametrize("name", DERIVED)
def test_what_is_given_is_kept_and_the_rest_derived(tree, name):
    other = spc.Spc(tree.octrees, tree.lengths, **tree.to_dict([name]))
    torch.testing.assert_close(other.to_dict(), tree.to_dict())
    assert getattr(other, name) is getattr(tree, name)


def test_sizes_and_keys(tree):
    assert tree.batch_size == 2
    assert torch.equal(tree.num_points(2), tree.pyramids[:, 0, 2])
    assert tree.to_dict().keys() == spc.Spc.KEYS == {"octrees", "lengths", *DERIVED}
    assert tree.to_dict(["features"]) == {"features": None}


def test_from_list(tree):
    other = spc.Spc.from_list(tree.octrees.split(tree.lengths.tolist()))
    torch.testing.assert_close(other.to_dict(), tree.to_dict())


@pytest.mark.parametrize("name", ["octrees", "lengths", *DERIVED[1:]])
@pytest.mark.parametrize(
    "spoil",
    [torch.Tensor.tolist, torch.Tensor.float, lambda tensor: tensor[None], lambda tensor: tensor.to("meta")],
    ids=["type", "dtype", "rank", "device"],
)
def test_wrong_arguments_fail_an_assertion(tree, name, spoil):
    with pytest.raises(AssertionError, match=f"{name}|meta"):
        spc.Spc(**tree.to_dict() | {name: spoil(getattr(tree, name))})


@pytest.mark.parametrize("wrong", [{"max_level": 3.0}, {"max_level": 2}, {"features": [1]}])
def test_other_wrong_arguments(tree, wrong):
    with pytest.raises(AssertionError):
        spc.Spc(**tree.to_dict() | wrong)


def test_a_wrong_depth_is_found_by_the_scan(tree):
    with pytest.raises(ValueError, match="max_level is 4"):
        _ = spc.Spc(tree.octrees, tree.lengths, max_level=4).pyramids


def test_an_empty_octree_takes_the_depth_it_is_given(device):
    tree = spc.Spc(torch.zeros(1, dtype=torch.uint8, device=device), torch.ones(1, dtype=torch.int32), max_level=3)
    assert tree.pyramids.tolist() == [[[1, 0, 0, 0, 0], [0, 1, 1, 1, 1]]]
    assert tree.point_hierarchies.tolist() == [[0, 0, 0]]


@pytest.mark.filterwarnings("ignore:exsum")
def test_the_old_layout_of_exsum(tree):
    old = spc.scan_octrees(tree.octrees, tree.lengths, legacy_exsum=True)[2]
    with pytest.warns(DeprecationWarning, match="exsum"):
        assert torch.equal(spc.Spc(tree.octrees, tree.lengths, exsum=old).exsum, tree.exsum)
    with pytest.raises(ValueError, match="exsum"):
        spc.Spc(tree.octrees, tree.lengths, exsum=old[1:])


def test_moving(device):
    tree = spc.Spc.from_features(torch.randn(2, 3, 4, 4, 4))
    expected = tree.to_dict()
    moved = tree.cuda() if device.type == "cuda" else tree.to("meta")
    assert tree.to("cpu") is tree
    assert tree.cpu() is tree
    assert moved.to(moved.octrees.device) is moved
    assert not any(each.is_cpu for each in (moved.octrees, moved.exsum, moved.point_hierarchies, moved.features))
    assert moved.lengths.is_cpu
    assert moved.pyramids.is_cpu
    if device.type == "cuda":
        torch.testing.assert_close(moved.cpu().to_dict(), expected)


def test_it_loads_with_weights_only(tree, tmp_path):
    expected = tree.to_dict()
    torch.save(tree, tmp_path / "tree.pt")
    torch.testing.assert_close(torch.load(tmp_path / "tree.pt", weights_only=True).to_dict(), expected)


def test_pickles_name_the_public_module(tree):
    data = pickle.dumps(tree)
    assert b"spc._spc" not in data
    torch.testing.assert_close(pickle.loads(data).to_dict(), tree.to_dict())
