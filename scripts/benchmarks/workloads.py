"""The reference models as the baselines train them: standard layers, default Adam and the classic preset."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset

from ignite_es import reference
from ignite_es.reference import cifar10, cora, mnist
from ignite_es.reference.datasets import import_extra, resolve_data_dir

IMAGE_DATASETS = {
    "mnist": (mnist, "MNIST", 0.1307, 0.3081, 1000),
    "cifar10": (cifar10, "CIFAR10", 0.5, 0.5, 128),
}


class Batches:
    """Preprocessed tensors, batched by indexing."""

    def __init__(self, x, y, batch_size, shuffle=False):
        self.x, self.y, self.batch_size, self.shuffle = x, y, batch_size, shuffle

    def __len__(self):
        return math.ceil(len(self.x) / self.batch_size)

    def __iter__(self):
        if not self.shuffle:
            return zip(self.x.split(self.batch_size), self.y.split(self.batch_size), strict=True)
        order = torch.randperm(len(self.x), device=self.x.device)
        return ((self.x[indices], self.y[indices]) for indices in order.split(self.batch_size))


def create_batches(task):
    """Return the training and validation batches of a task whose data are tensors."""
    return Batches(*task.train, task.batch_size, shuffle=True), Batches(*task.val, 4 * task.batch_size)


class NodeClassifier(nn.Module):
    """Maps node indices to logits, so that the GCN works in any loop over (input, target) batches."""

    def __init__(self, gcn, graph):
        super().__init__()
        self.gcn, self.graph = gcn, graph

    def forward(self, nodes):
        return self.gcn(self.graph.x, self.graph.edge_index)[nodes]


@cache
def load_cached_images(name, train):
    return IMAGE_DATASETS[name][0].load_images(None, train)


class Workload:
    """`style` is "loader" (as in tutorials), "tensors" (preprocessed once) or "copied" (our fast step)."""

    def __init__(self, name, style, seed, device, epochs=None):
        torch.manual_seed(seed)
        recipe = reference.get_recipe(name, "classic")
        self.name, self.style, self.device = name, style, device
        self.monitor = recipe.stopping.get("monitor", "loss")
        self.eval_every = recipe.options.get("eval_every", 1)
        self.patience = epochs if epochs else recipe.stopping["patience"]
        self.max_epochs = epochs or recipe.options["max_epochs"]
        self._set_up_graph() if name == "cora" else self._set_up_images(seed)
        self.model.to(device)

    def create_optimizer(self):
        lr = 0.005 if self.name == "cora" else 0.001
        return torch.optim.Adam(self.model.parameters(), lr, fused=self.style == "copied" or None)

    def move_to_device(self, batches):
        return ((x.to(self.device), y.to(self.device)) for x, y in batches)

    def get_score(self, metrics):
        """Return the monitored metric, signed so that higher is better."""
        return metrics["accuracy"] if self.monitor == "accuracy" else -metrics["loss"]

    @torch.no_grad()
    def evaluate(self, batches):
        self.model.eval()
        outputs_and_targets = [(self.model(x), y) for x, y in self.move_to_device(batches)]
        output, y = map(torch.cat, zip(*outputs_and_targets, strict=True))
        return {
            "loss": F.cross_entropy(output, y).item(),
            "accuracy": (output.argmax(1) == y).float().mean().item(),
        }

    def _set_up_graph(self):
        graph = cora.planetoid("Cora").to(self.device)
        gcn = (cora.SparseGCN if self.style == "copied" else cora.GCN)(graph.num_features, 128, 64, 7)
        for layer in gcn.layers:
            layer.cached = self.style == "tensors"
        self.model = NodeClassifier(gcn, graph)
        masks = (graph.train_mask, graph.val_mask, graph.test_mask)
        self.train, self.val, self.test = (
            Batches(mask.nonzero().flatten(), graph.y[mask], len(mask)) for mask in masks
        )

    def _set_up_images(self, seed):
        module, dataset_name, mean, std, eval_batch_size = IMAGE_DATASETS[self.name]
        self.model = module.create_model()
        if self.name == "cifar10" and self.style == "copied":
            self.model.to(memory_format=torch.channels_last)
        elif self.name == "cifar10":
            self.model = nn.Sequential(*(self.model[index] for index in (0, 2, 1, 3, 5, 4)), *self.model[6:])
        x, y = load_cached_images(self.name, True)
        # The split that `fit` makes with this seed.
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
        val, train = order[: len(x) // 5], order[len(x) // 5 :]
        self.test = Batches(*load_cached_images(self.name, False), eval_batch_size)
        if self.style == "loader":
            vision = import_extra("torchvision")
            transforms = [vision.transforms.ToTensor(), vision.transforms.Normalize(mean, std)]
            images = getattr(vision.datasets, dataset_name)(
                resolve_data_dir(None), True, vision.transforms.Compose(transforms)
            )
            self.train = DataLoader(Subset(images, train.tolist()), 64, shuffle=True)
            self.val = DataLoader(Subset(images, val.tolist()), 64)
        else:
            self.train = Batches(x[train].to(self.device), y[train].to(self.device), 64, shuffle=True)
            self.val = Batches(x[val].to(self.device), y[val].to(self.device), eval_batch_size)
