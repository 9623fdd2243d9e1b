"""A GRU learns to reverse sequences. It is stopped by the exact match of what it generates by itself."""

import torch
from torch import nn

from ignite_es import Task, fit

SYMBOL_COUNT, LENGTH = 6, 5


class Reverser(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(SYMBOL_COUNT + 1, 16)  # The last symbol starts the output.
        self.gru, self.head = nn.GRU(16, 48, batch_first=True), nn.Linear(48, SYMBOL_COUNT)

    def forward(self, source, prefix):
        """Return the logits of each output symbol, given the symbols before it."""
        start = torch.full_like(source[:, :1], SYMBOL_COUNT)
        states, _ = self.gru(self.embedding(torch.cat([source, start, prefix], 1)))
        return self.head(states[:, LENGTH:]).transpose(1, 2)

    def generate(self, source):
        output = source[:, :0]
        for _ in range(LENGTH):
            output = torch.cat([output, self(source, output)[:, :, -1:].argmax(1)], 1)
        return output


def create_data(count):
    source = torch.randint(SYMBOL_COUNT, (count, LENGTH))
    return {"source": source, "prefix": source.flip(1)[:, :-1], "labels": source.flip(1)}


def compute_exact_match(model, batches):
    matches = [(model.generate(batch["source"]) == batch["labels"]).all(1) for batch in batches]
    return {"exact_match": torch.cat(matches).float().mean()}


def create_task():
    model = Reverser()
    return Task(
        model=model,
        train=create_data(600),
        val=create_data(200),
        test=create_data(200),
        loss=nn.CrossEntropyLoss(),
        optimizer=torch.optim.Adam(model.parameters(), 0.01),
        evaluate=compute_exact_match,
    )


if __name__ == "__main__":
    result = fit(create_task, monitor="exact_match", mode="max", max_epochs=40, seed=0)
