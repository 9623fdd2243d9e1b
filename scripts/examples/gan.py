"""Train a GAN on a ring of points with a custom training step, and save the best generator."""

import torch
import torch.nn.functional as F
from torch import nn

from ignite_es import EarlyStopping, Task, fit


def sample_ring(sample_count):
    return 2 * F.normalize(torch.randn(sample_count, 2)) + 0.1 * torch.randn(sample_count, 2)


def create_network(out_features):
    return nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, out_features)
    )


def generate_samples(model, real):
    return model.generator(torch.randn_like(real))


def train_step(model, batch, optimizers):
    (real,), (generator_optimizer, critic_optimizer) = batch, optimizers
    fake = generate_samples(model, real)
    critic_loss = F.softplus(model.critic(fake.detach())).mean() + F.softplus(-model.critic(real)).mean()
    critic_optimizer.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()
    generator_loss = F.softplus(-model.critic(fake)).mean()
    generator_optimizer.zero_grad()
    generator_loss.backward()
    generator_optimizer.step()
    return {"critic": critic_loss, "generator": generator_loss}


def compute_energy_distance(fake, real):
    return (
        2 * torch.cdist(fake, real).mean() - torch.cdist(fake, fake).mean() - torch.cdist(real, real).mean()
    )


def task():
    model = nn.ModuleDict({"generator": create_network(2), "critic": create_network(1)})
    return Task(
        model=model,
        train=sample_ring(4096),
        val=sample_ring(512),
        optimizer=[
            torch.optim.Adam(network.parameters(), 1e-3, betas=(0.5, 0.999)) for network in model.values()
        ],
        step=train_step,
        forward=generate_samples,
        metrics={"distance": compute_energy_distance},
        name="gan",
    )


if __name__ == "__main__":
    fit(task, EarlyStopping(5, monitor="distance", mode="min", average=True), max_epochs=30, seed=0)
