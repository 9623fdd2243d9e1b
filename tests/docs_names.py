"""Names that the code blocks in the docs assume are defined: a model, data and engines."""

from importlib.util import find_spec

import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, Loss
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import create_samples, network

torch.manual_seed(0)
(x, y), (x_val, y_val), (x_test, y_test) = create_samples(100), create_samples(40, 1), create_samples(40, 2)
train_loader, val_loader = DataLoader(TensorDataset(x, y), 20), DataLoader(TensorDataset(x_val, y_val), 20)
model, loss = network(), torch.nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), 0.03)
trainer = create_supervised_trainer(model, optimizer, loss)
evaluator = create_supervised_evaluator(model, {"loss": Loss(loss), "accuracy": Accuracy()})
trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val_loader))


def train_one_epoch():
    model.train()
    optimizer.zero_grad()
    loss(model(x), y).backward()
    optimizer.step()


def validate():
    return loss(model.eval()(x_val), y_val)


if find_spec("lightning"):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return loss(self.model(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model

if find_spec("transformers"):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    pretrained = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes))
    train_set = val_set = [{"input_ids": [token, 1], "labels": token % 2} for token in range(1, 9)]
