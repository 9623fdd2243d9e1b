"""Full-batch graph data, where a mask selects the nodes of each split."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ignite_es.errors import UsageError
from ignite_es.training.data.batches import is_graph, map_tensor_leaves
from ignite_es.training.data.source import DataSource, get_local_shard
from ignite_es.weights.digests import compute_digest


class NodeBatch(NamedTuple):
    """A batch in which the model receives the full graph, and the loss covers only `nodes`."""

    graph: Any
    nodes: Tensor

    def select_nodes(self, tree: Any) -> Any:
        """Index by `nodes` every tensor in `tree` that has one row per node of the graph."""
        node_dimension = (self.graph.num_nodes,)
        return map_tensor_leaves(
            lambda tensor: tensor[self.nodes] if tensor.shape[:1] == node_dimension else tensor, tree
        )


def format_link_prediction_hint(batch: Any) -> str:
    """Return a sentence to append to an error if `batch` has a graph with edge labels, else `""`."""
    graph = batch.graph if isinstance(batch, NodeBatch) else batch
    if isinstance(graph, list | tuple) and graph:  # The batches of one step.
        return format_link_prediction_hint(graph[0])
    if not (is_graph(graph) and "edge_label" in graph):
        return ""
    return (
        " For link prediction, pass each split as a list with one graph, and "
        "Task(prepare_batch=lambda graph: (graph, graph.edge_label))."
    )


@dataclass(eq=False)
class GraphSource(DataSource):
    graph: Any
    nodes: Tensor

    @classmethod
    def from_mask(cls, graph: Any, split: str) -> Self:
        mask = getattr(graph, f"{split}_mask", None)
        if not (isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim == 1):
            raise UsageError(
                f"The graph needs a {split}_mask with one boolean for each node."
                f"{format_link_prediction_hint(graph)}"
            )
        if "edge_label_index" in graph and graph.edge_label_index.shape[-1] == graph.num_nodes:
            raise UsageError(
                f"The graph has as many labeled edges as nodes, so {split}_mask could select either."
                f"{format_link_prediction_hint(graph)} For node classification, delete edge_label_index."
            )
        return cls(graph, mask.nonzero().flatten())

    @property
    def sample_count(self) -> int:
        return len(self.nodes)

    @property
    def batch_count(self) -> int:
        return 1

    def describe(self) -> str:
        return f"{self.sample_count} of {self.graph.num_nodes} nodes, {self.graph.num_edges} edges"

    def compute_fingerprint(self) -> dict[str, Any]:
        attributes = {
            name: value for name, value in self.graph.to_dict().items() if not name.endswith("_mask")
        }
        return {"values": compute_digest((attributes, self.nodes))}

    def iter_training_batches(self, epoch: int, skip: int) -> Iterator[NodeBatch]:
        return iter(self.get_evaluation_batches()[skip:])

    def get_evaluation_batches(self) -> list[NodeBatch]:
        return [NodeBatch(self.graph, get_local_shard(self.nodes))]

    def get_ordered_batches(self) -> list[NodeBatch]:
        return [NodeBatch(self.graph, self.nodes)]

    def select_samples(self, indices: Tensor) -> Self:
        return replace(self, nodes=self.nodes[indices])

    def concat(self, other: Self) -> Self:
        if other.graph is not self.graph:
            raise UsageError("refit requires the training and validation nodes to be in the same graph.")
        return replace(self, nodes=torch.cat([self.nodes, other.nodes]).unique())
