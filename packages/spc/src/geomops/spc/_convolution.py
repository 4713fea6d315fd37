"""Convolutions. The octree fills a neighbour table, and the engine does the arithmetic."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ._checks import (
    all_starts,
    as_cells,
    checked_level,
    current_exsum,
    read_pyramids,
    require_cells,
    require_hierarchy,
    require_known_keywords,
    require_octree,
    require_rows,
    stored_lengths,
)
from ._runtime.checks import (
    FLOATING,
    plain_integer,
    require_dtype,
    require_same_device,
    require_tensor,
)
from ._runtime.native import native
from ._runtime.ops import op
from ._runtime.watchers import host_values, is_constant, outside_inference_mode
from .engine.convolution import convolve
from .engine.table import NeighbourTable, table_of


@op(
    "find_neighbours(Tensor octrees, Tensor exsum, Tensor point_hierarchies, Tensor kernel_vectors, SymInt[] starts,"
    " int depth, int input_level, int output_level, bool transposed, bool mirrored) -> Tensor",
    native.find_neighbours,
)
def _find_neighbours(
    octrees: Tensor,
    exsum: Tensor,
    point_hierarchies: Tensor,
    kernel_vectors: Tensor,
    starts: list[int],
    depth: int,
    input_level: int,
    output_level: int,
    *_: object,
) -> Tensor:
    outputs = sum(starts[output_level + 1 :: depth + 2]) - sum(starts[output_level :: depth + 2])
    return octrees.new_empty((kernel_vectors.shape[0], outputs), dtype=torch.int32)


def checked_jump(jump: int) -> int:
    jump = plain_integer(jump, "jump")
    if jump < 0:
        raise ValueError(f"jump is {jump}, expected at least 0")
    return jump


def is_symmetric(kernel_vectors: Tensor) -> bool:
    """Whether the vectors are their own negation in reverse order. It waits for their device."""
    vectors = host_values(kernel_vectors, "kernel_vectors")
    return vectors[::-1] == [[-x, -y, -z] for x, y, z in vectors]


def may_read(tensor: Tensor) -> bool:
    """Whether a tensor's values can be brought to the host now."""
    if not is_constant(tensor):
        return False
    return tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing())


@dataclass
class OctreeKernel:
    """The checked arguments that decide which rows a convolution joins."""

    octrees: Tensor
    exsum: Tensor
    point_hierarchies: Tensor
    kernel_vectors: Tensor
    starts: list[int]
    depth: int
    input_level: int
    output_level: int
    transposed: bool
    num_inputs: int
    num_outputs: int

    def table(self, symmetric: bool) -> NeighbourTable:
        mirrored = symmetric and self.input_level == self.output_level
        tensors = self.octrees, self.exsum, self.point_hierarchies, self.kernel_vectors
        levels = self.starts, self.depth, self.input_level, self.output_level
        entries = _find_neighbours(*tensors, *levels, self.transposed, mirrored)
        return table_of(entries, self.num_inputs, mirrored=mirrored)

    def run(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, table: NeighbourTable | None, symmetric: bool
    ) -> tuple[Tensor, int]:
        num_taps = self.kernel_vectors.shape[0]
        require_dtype(input, "input", FLOATING)
        require_rows(input, "input", self.num_inputs, self.input_level)
        require_same_device(input, "input", self.octrees, "octrees")
        require_tensor(weight, "weight")
        if weight.dim() != 3 or weight.shape[:2] != (num_taps, input.shape[1]):
            raise ValueError(f"weight has shape {list(weight.shape)}, expected [{num_taps}, {input.shape[1]}, Cout]")
        if table is None:
            table = self.table(symmetric)
        elif not isinstance(table, NeighbourTable):
            raise TypeError(f"table is a {type(table).__name__}, expected a NeighbourTable")
        elif (table.num_inputs, table.num_outputs, table.num_taps) != (self.num_inputs, self.num_outputs, num_taps):
            raise ValueError(
                f"table has {table.num_inputs} inputs, {table.num_outputs} outputs and {table.num_taps} taps, "
                f"expected {self.num_inputs}, {self.num_outputs} and {num_taps}"
            )
        return convolve(input, weight, table, bias), self.output_level


def checked_kernel(
    octrees: Tensor,
    point_hierarchies: Tensor,
    level: int,
    pyramids: Tensor,
    exsum: Tensor,
    kernel_vectors: Tensor,
    jump: int,
    transposed: bool,
    stacklevel: int = 2,
) -> OctreeKernel:
    """`stacklevel` is the frame that a warning should name, counted from the caller."""
    require_octree(octrees, "octrees")
    items, depth = read_pyramids(pyramids), int(pyramids.shape[2]) - 2
    exsum = current_exsum(exsum, octrees.shape[0], stored_lengths(items, octrees.shape[0]), stacklevel + 1)
    require_hierarchy(point_hierarchies, sum([item.num_nodes for item in items]), "point_hierarchies")
    require_cells(kernel_vectors, "kernel_vectors")
    level, jump = checked_level(level, depth), checked_jump(jump)
    output_level = checked_level(level + jump if transposed else level - jump, depth, "the output level")
    tensors = octrees.contiguous(), exsum, as_cells(point_hierarchies), as_cells(kernel_vectors)
    num_inputs, num_outputs = [sum([item.sizes[each] for item in items]) for each in (level, output_level)]
    return OctreeKernel(*tensors, all_starts(items), depth, level, output_level, transposed, num_inputs, num_outputs)


def _is_plainly_symmetric(kernel_vectors: Tensor) -> bool:
    """As `is_symmetric`, but False where finding out would take a wait."""
    return kernel_vectors.is_cpu and may_read(kernel_vectors) and is_symmetric(kernel_vectors)


@outside_inference_mode
def neighbour_table(
    octrees: Tensor,
    point_hierarchies: Tensor,
    level: int,
    pyramids: Tensor,
    exsum: Tensor,
    kernel_vectors: Tensor,
    jump: int = 0,
    transposed: bool = False,
    **kwargs: object,
) -> NeighbourTable:
    """Finds a convolution's neighbours once, for any number of layers to share.

    Pass the result as ``table=`` to calls with these same arguments, or to `convolve`.

    Args:
        octrees: uint8 ``[bytes]``, the bytes of a batch.
        point_hierarchies: int16 ``[nodes, 3]``, the cell of each node.
        level: the input's level.
        pyramids: int32 ``[B, 2, L + 2]``, on the CPU.
        exsum: int32 ``[bytes]``, the running counts of set bits.
        kernel_vectors: integer ``[K, 3]``, the kernel's offsets.
        jump: the number of levels between the input and the output.
        transposed: whether the table is for `conv_transpose3d`, and not for `conv3d`.
        **kwargs: the other entries of `Spc.to_dict`, which are ignored.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> tree = spc.Spc.make_dense(level=1, device="cpu")
        >>> table = spc.neighbour_table(**tree.to_dict(), level=1, kernel_vectors=torch.tensor([[0, 0, 1]]))
        >>> spc.convolve(torch.arange(8.0)[:, None], torch.ones(1, 1, 1), table).flatten().tolist()
        [1.0, 0.0, 3.0, 0.0, 5.0, 0.0, 7.0, 0.0]
    """
    require_known_keywords("neighbour_table", kwargs)
    kernel = checked_kernel(
        octrees, point_hierarchies, level, pyramids, exsum, kernel_vectors, jump, bool(transposed), 3
    )
    return kernel.table(jump == 0 and may_read(kernel_vectors) and is_symmetric(kernel_vectors))._prepared()


def conv3d(
    octrees: Tensor,
    point_hierarchies: Tensor,
    level: int,
    pyramids: Tensor,
    exsum: Tensor,
    input: Tensor,
    weight: Tensor,
    kernel_vectors: Tensor,
    jump: int = 0,
    bias: Tensor | None = None,
    *,
    table: NeighbourTable | None = None,
    **kwargs: object,
) -> tuple[Tensor, int]:
    """Convolves the features of one level onto the same level, or a coarser one.

    For each node ``p`` of ``level - jump``, and leaving out the terms that have no node::

        out[p] = bias + sum over k of input[2**jump * p + kernel_vectors[k]] @ weight[k]

    Args:
        octrees: uint8 ``[bytes]``, the bytes of a batch.
        point_hierarchies: int16 ``[nodes, 3]``, the cell of each node.
        level: the input's level.
        pyramids: int32 ``[B, 2, L + 2]``, on the CPU.
        exsum: int32 ``[bytes]``, the running counts of set bits.
        input: ``[N, in]``, a row for each node of `level`.
        weight: ``[K, in, out]``, a matrix for each kernel vector.
        kernel_vectors: integer ``[K, 3]``, the kernel's offsets, in cells of the finer level.
        jump: how many levels coarser the output is. It acts as a stride of ``2**jump``.
        bias: ``[out]``, or None.
        table: the result of `neighbour_table` for these arguments, which saves finding the neighbours again.
        **kwargs: the other entries of `Spc.to_dict`, which are ignored.

    Returns:
        The features ``[M, out]``, with a row for each node of the output's level, and that level.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> tree = spc.Spc.make_dense(level=1, device="cpu")
        >>> children = torch.cartesian_prod(*[torch.arange(2)] * 3)
        >>> input, weight = torch.ones(8, 1), torch.ones(8, 1, 1)
        >>> spc.conv3d(**tree.to_dict(), level=1, input=input, weight=weight, kernel_vectors=children, jump=1)
        (tensor([[8.]]), 0)
    """
    require_known_keywords("conv3d", kwargs)
    kernel = checked_kernel(octrees, point_hierarchies, level, pyramids, exsum, kernel_vectors, jump, False)
    return kernel.run(input, weight, bias, table, _is_plainly_symmetric(kernel_vectors))


def conv_transpose3d(
    octrees: Tensor,
    point_hierarchies: Tensor,
    level: int,
    pyramids: Tensor,
    exsum: Tensor,
    input: Tensor,
    weight: Tensor,
    kernel_vectors: Tensor,
    jump: int = 0,
    bias: Tensor | None = None,
    *,
    table: NeighbourTable | None = None,
    **kwargs: object,
) -> tuple[Tensor, int]:
    """The transpose of `conv3d`, which goes to the same level or a finer one.

    For each node ``p`` of ``level + jump``, and leaving out the terms that have no node or an inexact division::

        out[p] = bias + sum over k of input[(p - kernel_vectors[k]) / 2**jump] @ weight[k]

    Args:
        octrees: uint8 ``[bytes]``, the bytes of a batch.
        point_hierarchies: int16 ``[nodes, 3]``, the cell of each node.
        level: the input's level.
        pyramids: int32 ``[B, 2, L + 2]``, on the CPU.
        exsum: int32 ``[bytes]``, the running counts of set bits.
        input: ``[N, in]``, a row for each node of `level`.
        weight: ``[K, in, out]``, a matrix for each kernel vector.
        kernel_vectors: integer ``[K, 3]``, the kernel's offsets, in cells of the finer level.
        jump: how many levels finer the output is. It acts as a stride of ``2**jump``.
        bias: ``[out]``, or None.
        table: the result of `neighbour_table` for these arguments, which saves finding the neighbours again.
        **kwargs: the other entries of `Spc.to_dict`, which are ignored.

    Returns:
        The features ``[M, out]``, with a row for each node of the output's level, and that level.
    """
    require_known_keywords("conv_transpose3d", kwargs)
    kernel = checked_kernel(octrees, point_hierarchies, level, pyramids, exsum, kernel_vectors, jump, True)
    return kernel.run(input, weight, bias, table, _is_plainly_symmetric(kernel_vectors))
