from collections.abc import Sequence

from torch import Tensor

cuda_architectures: str

def forward(input1: Tensor, input2: Tensor, settings: Sequence[int], tf32: bool, /) -> Tensor: ...
def backward(
    grad: Tensor, input1: Tensor, input2: Tensor, settings: Sequence[int], want1: bool, want2: bool, tf32: bool, /
) -> tuple[Tensor, Tensor]: ...
