"""`torch.nn.functional` on the features of a tensor or a field. Losses give plain tensors; the rest keep the kind and
the key of their input."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from torch import Tensor
from torch.nn import functional

from .minkowski.base import Kind, TensorBase, require_tensor_or_field
from .minkowski.left_out import explain_missing

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _OnFeatures(Protocol):
    def __call__(self, input: Kind, *args: Any, **kwargs: Any) -> Kind: ...


class _Loss(Protocol):
    def __call__(self, input: TensorBase, target: Tensor | TensorBase, *args: Any, **kwargs: Any) -> Tensor: ...


def _named(function: _Function, name: str) -> _Function:
    function.__name__ = function.__qualname__ = name  # pickles find a function by its name
    function.__doc__ = f"`torch.nn.functional.{name}`, with its arguments, on the ``[N, C]`` features of `input`."
    return function


def _wrap_tensor(input: Kind, F: Tensor) -> Kind:
    """The features `F` on the coordinates of `input`. Projects import this name for functions of their own."""
    require_tensor_or_field(input)
    wrapped = input._like(input._features)
    wrapped._replace_features(F)
    return wrapped


def _on_features(name: str) -> _OnFeatures:
    plain = getattr(functional, name)

    def apply(input: Kind, *args: Any, **kwargs: Any) -> Kind:
        require_tensor_or_field(input)
        features = plain(input._features, *args, **kwargs)
        if features.dim() != 2 or features.shape[0] != len(input):
            raise ValueError(f"{name} gave shape {list(features.shape)}, expected [{len(input)}, C]")
        return input._like(features)

    return _named(apply, name)


def _loss(name: str) -> _Loss:
    plain = getattr(functional, name)

    def apply(input: TensorBase, target: Tensor | TensorBase, *args: Any, **kwargs: Any) -> Tensor:
        require_tensor_or_field(input)
        return plain(
            input._features, input._operand(target) if isinstance(target, TensorBase) else target, *args, **kwargs
        )

    return _named(apply, name)


alpha_dropout = _on_features("alpha_dropout")
batch_norm = _on_features("batch_norm")
celu = _on_features("celu")
dropout = _on_features("dropout")
elu = _on_features("elu")
gelu = _on_features("gelu")
glu = _on_features("glu")
gumbel_softmax = _on_features("gumbel_softmax")
hardshrink = _on_features("hardshrink")
hardsigmoid = _on_features("hardsigmoid")
hardswish = _on_features("hardswish")
hardtanh = _on_features("hardtanh")
leaky_relu = _on_features("leaky_relu")
linear = _on_features("linear")
log_softmax = _on_features("log_softmax")
logsigmoid = _on_features("logsigmoid")
normalize = _on_features("normalize")
prelu = _on_features("prelu")
relu = _on_features("relu")
relu6 = _on_features("relu6")
rrelu = _on_features("rrelu")
selu = _on_features("selu")
sigmoid = _on_features("sigmoid")
silu = _on_features("silu")
softmax = _on_features("softmax")
softmin = _on_features("softmin")
softplus = _on_features("softplus")
softshrink = _on_features("softshrink")
softsign = _on_features("softsign")
tanh = _on_features("tanh")
tanhshrink = _on_features("tanhshrink")
threshold = _on_features("threshold")

binary_cross_entropy = _loss("binary_cross_entropy")
binary_cross_entropy_with_logits = _loss("binary_cross_entropy_with_logits")
cross_entropy = _loss("cross_entropy")
gaussian_nll_loss = _loss("gaussian_nll_loss")
hinge_embedding_loss = _loss("hinge_embedding_loss")
huber_loss = _loss("huber_loss")
kl_div = _loss("kl_div")
l1_loss = _loss("l1_loss")
mse_loss = _loss("mse_loss")
multi_margin_loss = _loss("multi_margin_loss")
multilabel_margin_loss = _loss("multilabel_margin_loss")
multilabel_soft_margin_loss = _loss("multilabel_soft_margin_loss")
nll_loss = _loss("nll_loss")
poisson_nll_loss = _loss("poisson_nll_loss")
smooth_l1_loss = _loss("smooth_l1_loss")
soft_margin_loss = _loss("soft_margin_loss")

__all__ = [
    "alpha_dropout",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "celu",
    "cross_entropy",
    "dropout",
    "elu",
    "gaussian_nll_loss",
    "gelu",
    "glu",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hinge_embedding_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "mse_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "multilabel_soft_margin_loss",
    "nll_loss",
    "normalize",
    "poisson_nll_loss",
    "prelu",
    "relu",
    "relu6",
    "rrelu",
    "selu",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "soft_margin_loss",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
    "tanhshrink",
    "threshold",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__, __package__)
