"""Two torch-geometric tasks: node classification with GraphSAGE on CiteSeer, and graph classification.

ignite-es train scripts/examples/graphs.py:citeseer
ignite-es train scripts/examples/graphs.py:shapes --average
"""

import torch
import torch.nn.functional as F
from ignite.metrics import Accuracy
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GIN, GraphSAGE, global_mean_pool
from torch_geometric.utils import barabasi_albert_graph, erdos_renyi_graph

from ignite_es import EarlyStopping, Task, fit
from ignite_es.reference.cora import planetoid


def create_classification_task(model, **data):
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    return Task(
        model=model, loss=F.cross_entropy, optimizer=optimizer, metrics={"accuracy": Accuracy()}, **data
    )


def citeseer(data_dir=None):
    graph = planetoid("CiteSeer", data_dir)
    model = GraphSAGE(-1, hidden_channels=64, num_layers=2, out_channels=6, dropout=0.5)
    return create_classification_task(model, train=graph, val=graph, test=graph)  # Each split uses its mask.


class GraphClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = GIN(1, hidden_channels=32, num_layers=2), nn.Linear(32, 2)

    def forward(self, x, edge_index, batch):  # Passed from the batch's attributes by name.
        return self.head(global_mean_pool(self.encoder(x, edge_index), batch))


def shapes():
    """Classify graphs as preferential-attachment (Barabási-Albert) or uniformly random (Erdős-Rényi)."""

    def create_graph(label):
        edges = barabasi_albert_graph(30, 2) if label else erdos_renyi_graph(30, 0.11)
        return Data(x=torch.ones(30, 1), edge_index=edges, y=torch.tensor([label]))

    graphs = [create_graph(index % 2) for index in range(300)]
    train = DataLoader(graphs[:240], batch_size=32, shuffle=True)
    test = DataLoader(graphs[240:], batch_size=64)
    return create_classification_task(GraphClassifier(), train=train, val=0.25, test=test)


if __name__ == "__main__":
    fit(shapes, EarlyStopping(patience=5), max_epochs=40, seed=0)
