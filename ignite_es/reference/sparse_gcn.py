"""A GCN built from sparse matrix products, with the same function and weights as `GCNConv` layers."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class SparseGCN(nn.Module):
    """Optimized for repeated calls on one graph with sparse features. The features get no gradient."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(*pair) for pair in itertools.pairwise(widths))
        self._graph: _SparseGraph | None = None

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        graph = self._graph
        if graph is None or not graph.is_built_from(x, edge_index):
            graph = self._graph = _SparseGraph(x, edge_index)
        layers: Any = self.layers
        first_layer, *other_layers = layers
        with torch.autocast(x.device.type, enabled=False):  # The sparse matrices are float32.
            hidden = (graph.adjacency @ (graph.features @ first_layer.lin.weight.T)).add_(first_layer.bias)
            for layer in other_layers:
                hidden = hidden.relu_() * _create_dropout_mask(hidden) if self.training else hidden.relu_()
                hidden = (graph.adjacency @ layer.lin(hidden)).add_(layer.bias)
        return hidden


class _Layer(nn.Module):
    """The parameters of a `GCNConv`, with the same names and initialization."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(out_features))
        self.lin = nn.Linear(in_features, out_features, bias=False)
        nn.init.xavier_uniform_(self.lin.weight)


class _SparseGraph:
    def __init__(self, x: Tensor, edge_index: Tensor) -> None:
        self._x, self._edge_index, self._versions = x, edge_index, (x._version, edge_index._version)
        node_count = len(x)
        self_loops = torch.arange(node_count, device=x.device).expand(2, -1)
        source, target = torch.cat([edge_index[:, edge_index[0] != edge_index[1]], self_loops], dim=1)
        scale = torch.bincount(target, minlength=node_count).to(x.dtype).rsqrt()
        self.adjacency = _SparseMatrix(
            target, source, scale[source] * scale[target], (node_count, node_count)
        )
        rows, columns = x.nonzero(as_tuple=True)
        self.features = _SparseMatrix(rows, columns, x[rows, columns], x.shape)

    def is_built_from(self, x: Tensor, edge_index: Tensor) -> bool:
        is_same = x is self._x and edge_index is self._edge_index
        return is_same and self._versions == (x._version, edge_index._version)


class _SparseMatrix:
    """A constant sparse matrix that caches its transpose, which autograd would recompute in each backward."""

    def __init__(self, rows: Tensor, columns: Tensor, values: Tensor, shape: Sequence[int]) -> None:
        self.matmul = _build_matmul(rows, columns, values, shape[0])
        self.transpose_matmul = _build_matmul(columns, rows, values, shape[1])

    def __matmul__(self, dense: Tensor) -> Tensor:
        return _SparseMatmul.apply(dense, self)


def _build_matmul(
    rows: Tensor, columns: Tensor, values: Tensor, row_count: int
) -> Callable[[Tensor], Tensor]:
    """Return a sparse-dense product implemented with `embedding_bag`, twice as fast as a CSR product."""
    rows, order = rows.sort(stable=True)
    offsets = torch.searchsorted(rows, torch.arange(row_count, device=rows.device))
    return partial(
        F.embedding_bag, columns[order], offsets=offsets, mode="sum", per_sample_weights=values[order]
    )


class _SparseMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, matrix: _SparseMatrix) -> Tensor:
        ctx.matrix = matrix
        return matrix.matmul(dense.detach().contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.matrix.transpose_matmul(gradient.contiguous()), None


def _create_dropout_mask(template: Tensor) -> Tensor:
    """Return 0 or 2 with equal probability. One 64-bit draw covers eight elements, unlike in `dropout`."""
    random_words = torch.empty(-(-template.numel() // 8), dtype=torch.int64, device=template.device).random_()
    return (random_words.view(torch.uint8)[: template.numel()] & 2).view(template.shape).to(template.dtype)
