"""Forwards that `fuse` must leave, wholly or in part, because it cannot prove what they do."""

import enum
import re
from functools import wraps
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import geomops.sparsetensor as ME
from geomops.sparsetensor import MinkowskiFunctional as MEF
from geomops.sparsetensor import explain_fusion
from geomops.sparsetensor.modules.resnet_block import BasicBlock


def conv(size=3, stride=1, **options):
    return ME.MinkowskiConvolution(8, 8, size, stride, dimension=2, **options)


def norm():
    return ME.MinkowskiBatchNorm(8)


CALLS = 0


def _head(self, x):
    return self.norm1(self.conv1(x))


def used_twice(self, x):
    y = _head(self, x)
    return self.relu(y * 1) + y + self.relu(y)


def changes_its_input(self, x):
    y = _head(self, x)
    self.relu(x)
    return self.relu(y + x)


def adds_into_its_input(self, x):
    x += _head(self, x)
    return MEF.relu(x)


def branches_on_data(self, x):
    y = _head(self, x)
    return self.relu(y) if y.F.sum() > 0 else y


def branches_on_mode(self, x):
    y = _head(self, x)
    return self.relu(y) if self.training else y * 2


def counts(self, x):
    self.calls += 1
    return self.relu(_head(self, x)) * self.calls


def appends(self, x):
    self.seen.append(1)
    return self.relu(_head(self, x)) * len(self.seen)


def counts_globally(self, x):
    global CALLS
    CALLS += 1
    return self.relu(_head(self, x))


def asks_for_none(self, x):
    extra = self.nothing(x)
    y = self.relu(_head(self, x))
    return y if extra is None else y + extra


def asks_for_identity(self, x):
    other = self.same(x)
    return self.relu(_head(self, x)) * (2 if other is x else 3)


def asks_for_the_class(self, x):
    y = self.same(x)
    return self.relu(_head(self, y)) * (2 if isinstance(y, ME.SparseTensor) else 3)


def catches(self, x):
    y = self.relu(_head(self, x))
    try:
        return self.wrong(y)
    except ValueError:
        return y


def reads_what_a_child_left(self, x):
    self.same(x)
    y = self.relu(_head(self, x))
    return y if self.same.last is None else y + self.same.last


def reads_a_shared_list(self, x):
    self.same(x)
    return self.relu(_head(self, x)) * len(self.same_log)


def shares_a_norm(self, x):
    y = _head(self, x)
    return MEF.relu(y + self.norm1(self.conv2(x)))


def adds_on_other_coordinates(self, x):
    return self.relu(self.norm1(self.down(x)) + self.spread(x))


def goes_without_gradients(self, x):
    with torch.no_grad():
        y = self.conv1(x)
    return self.relu(self.norm1(y))


class Mode(enum.Enum):
    ONE = 1


class Doubled(dict):
    def __getitem__(self, key):
        return 2 * super().__getitem__(key)


class Nothing(nn.Module):
    def forward(self, x):
        return None


class Same(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.log = None, []

    def forward(self, x):
        self.last = x.F.detach() * 2
        self.log.append(1)
        return x


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.norm1, self.relu = conv(), conv(), norm(), ME.MinkowskiReLU(inplace=True)
        self.settings, self.sizes, self.doubled = SimpleNamespace(flag=True, mode=Mode.ONE), [3, 3], Doubled(one=1)
        self.calls, self.seen, self.nothing, self.same = 0, [], Nothing(), Same()
        self.same_log, self.wrong = self.same.log, ME.MinkowskiConvolution(3, 3, 1, dimension=2)
        self.down, self.spread = conv(2, 2), conv(3, 2, expand_coordinates=True)


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (used_twice, "used twice"),
        (changes_its_input, "might change its input"),
        (adds_into_its_input, "fused conv1, norm1$"),
        (branches_on_data, "branches on its data"),
        (branches_on_mode, "fused conv1, norm1$"),
        (counts, "assigns to calls"),
        (appends, "uses append"),
        (counts_globally, "assigns to a variable"),
        (asks_for_none, "with `is`"),
        (asks_for_identity, "with `is`"),
        (asks_for_the_class, "what kind"),
        (catches, "catches errors"),
        (reads_what_a_child_left, "with `is`"),
        (reads_a_shared_list, "reads a list"),
        (shares_a_norm, "fused conv2, norm1, add, relu"),
        (adds_on_other_coordinates, "fused down, norm1$"),
        (goes_without_gradients, "a `with` block"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_what_cannot_be_proved_is_left(pair, assert_same, forward, words):
    before = CALLS
    fused, plain = pair(type("Block", (Awkward,), {"forward": forward})())
    writes = forward in (changes_its_input, adds_into_its_input)  # to a value that backward would need
    assert_same(fused, plain, with_gradients=[False] if writes else [True, False])
    assert re.search(words, explain_fusion(fused), re.MULTILINE)
    assert CALLS - before == (8 if forward is counts_globally else 0)


def imports(self, x):
    try:
        import math
    except ImportError:
        return False
    return math.pi > 3


SENTINEL = object()

# Each is true, and a careless proxy would say that it is not. Those with words cannot be known from a trace.
QUESTIONS = {
    "a flag after a call": (lambda self, x: (self.same(x), self.settings.flag is True)[1], "with `is`"),
    "a mode after a call": (lambda self, x: (self.same(x), self.settings.mode is Mode.ONE)[1], "with `is`"),
    "a mode before a call": (lambda self, x: (self.settings.mode, self.same(x))[0] is Mode.ONE, "with `is`"),
    "a dtype": (lambda self, x: x.F.dtype is torch.float64, "with `is`"),
    "a flag of a tensor": (lambda self, x: x.F.is_sparse is False, "with `is`"),
    "two managers": (lambda self, x: x.coordinate_manager is self.conv2(x).coordinate_manager, "with `is`"),
    "the same features": (lambda self, x: x.F is x.features, "with `is`"),
    "the same weight": (lambda self, x: self.conv1.kernel is self.conv1.kernel, "with `is`"),
    "a sentinel": (lambda self, x: getattr(x, "absent", SENTINEL) is SENTINEL, "a sentinel"),
    "a dict of its own kind": (lambda self, x: self.doubled["one"] == 2, "looks into a Doubled"),
    "a class's name": (lambda self, x: self.relu.__class__.__name__ == "MinkowskiReLU", None),
    "a tensor's class": (lambda self, x: x.__class__ is ME.SparseTensor and type(x) is ME.SparseTensor, None),
    "a list's class": (lambda self, x: type(self.sizes) is list, None),
    "a list's part": (lambda self, x: self.sizes[:1] == [3], None),
    "its own attributes": (lambda self, x: "sizes" in self.__dict__, None),
    "a special method": (lambda self, x: not hasattr(self.relu, "__len__"), None),
    "an import": (imports, None),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_gets_the_true_answer_or_ends_the_trace(pair, assert_same, name):
    question, words = QUESTIONS[name]

    class Block(Awkward):
        def forward(self, x):
            scale = 2 if question(self, x) else 3
            return self.relu(_head(self, x)) * scale

    fused, plain = pair(Block())
    assert_same(fused, plain, modes=[False])
    assert (words or "fused conv1, norm1, relu") in explain_fusion(fused)


def test_two_arguments_may_be_one_object(pair, make_input, assert_matches):
    class Block(Awkward):
        def forward(self, x, other):
            return self.relu(_head(self, x)) * (2 if other is x else 3)

    fused, plain = pair(Block().eval())
    make, features = make_input(plain)
    x = make(features)
    for other in (make(features), x):
        assert_matches(fused(x, other).F, plain(x, other).F)


def test_a_forward_that_holds_too_much_is_left_at_once():
    class Block(Awkward):
        def forward(self, x):
            return [self.relu(_head(self, x)), *[x * each for each in range(400)]]

    assert explain_fusion(Block()) == "(model): left, because it is too long to check"


@pytest.mark.parametrize(
    "kind", [ME.MinkowskiConvolution, ME.MinkowskiBatchNorm, ME.MinkowskiReLU, nn.BatchNorm1d, nn.ReLU]
)
def test_a_forward_that_is_replaced_on_the_class_runs(pair, make_input, monkeypatch, kind):
    model = pair(nn.Sequential(conv(), norm(), ME.MinkowskiReLU(), BasicBlock(8, 8, dimension=2)))[0]
    make, features = make_input(model)
    model(make(features))
    original, calls = kind.forward, []
    monkeypatch.setattr(kind, "forward", wraps(original)(lambda *args: (calls.append(1), original(*args))[1]))
    model(make(features))
    assert len(calls) == 3


def test_subclasses_and_hooks_are_left(pair, assert_same):
    class Twice(ME.MinkowskiBatchNorm):
        def forward(self, x):
            return super().forward(x) * 2

    class Block(Awkward):
        def forward(self, x):
            return MEF.relu(x + self.norm2(self.conv2(MEF.relu(_head(self, x)))))

    block = Block()
    block.norm1, block.norm2 = Twice(8), norm()
    block.norm2.register_forward_hook(lambda *arguments: arguments[2] * 3)
    assert_same(*pair(block))
    assert explain_fusion(block).splitlines() == [
        "(model): left norm1, because it is a subclass",
        "(model): left norm2, because it has a hook, or holds something unusual",
    ]
