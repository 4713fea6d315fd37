from collections.abc import Sequence

from torch import Tensor

cuda_architectures: str

def allocate_with(empty: object, allocate: object, free: object, /) -> None: ...
def forward(input1: Tensor, input2: Tensor, settings: Sequence[int], tf32: bool, /) -> Tensor: ...
def backward(
    grad: Tensor, input1: Tensor, input2: Tensor, settings: Sequence[int], want1: bool, want2: bool, tf32: bool, /
) -> tuple[Tensor, Tensor]: ...
def pack(map: Tensor, levels: int, flat: bool, by_slab: bool, /) -> Tensor: ...
def unpack(grad: Tensor, like: Tensor, shape: Sequence[int], levels: int, flat: bool, /) -> Tensor: ...
def pool_volume(volume: Tensor, height: int, width: int, levels: int, flat: bool, /) -> None: ...
def look_up(
    first: Tensor,
    pyramid: Tensor,
    volume: Tensor | None,
    coords: Tensor,
    settings: Sequence[int],
    scale: float | None,
    slope: int,
    tf32: bool,
    /,
) -> Tensor: ...
def look_up_backward(
    grads: Sequence[Tensor],
    coords: Sequence[Tensor],
    first: Tensor,
    pyramid: Tensor,
    settings: Sequence[int],
    scale: float | None,
    want1: bool,
    want2: bool,
    tf32: bool,
    bound: Tensor | None,
    /,
) -> tuple[Tensor, Tensor]: ...
