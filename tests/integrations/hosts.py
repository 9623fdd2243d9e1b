"""One experiment in each host framework, with the same batches."""

import math

import lightning
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from ignite_es.integrations import lightning as lightning_integration
from ignite_es.integrations import transformers as transformers_integration
from tests.helpers import create_samples

EPOCHS, BATCH_SIZE, ACCUMULATION_STEPS = 30, 8, 2
TRAIN, VAL = (
    [{"x": x, "labels": y} for x, y in zip(*create_samples(*size), strict=True)]
    for size in ((96, 0), (32, 1))
)
EPOCH_LENGTH = math.ceil(len(TRAIN) / (BATCH_SIZE * ACCUMULATION_STEPS))


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 3))

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(logits := self.layers(x), labels), "logits": logits}

    def training_step(self, batch):
        self.log("loss", loss := self(**batch)["loss"])
        return loss

    def validation_step(self, batch, _, dataloader_idx=0):
        self.log("val_loss", self(**batch)["loss"], batch_size=len(batch["x"]), sync_dist=True)

    def configure_optimizers(self):
        optimizer, scheduler = create_optimizer_and_scheduler(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def create_optimizer_and_scheduler(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 50))


@torch.no_grad()
def compute_validation_loss(model):
    model = (
        model if isinstance(model, nn.Module) else (new_model := Net(), new_model.load_state_dict(model))[0]
    )
    return model(**next(iter(DataLoader(VAL, 99))))["loss"].item()


def run_plain_loop(stopper, epochs=EPOCHS):
    model = Net()
    optimizer, scheduler = create_optimizer_and_scheduler(model)
    stopper.watch(model, optimizer, epoch_length=EPOCH_LENGTH, max_epochs=epochs)
    plateau = stopper._controller.features.configured_plateau
    for _ in range(epochs):
        for batch in DataLoader(TRAIN, BATCH_SIZE * ACCUMULATION_STEPS):
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
            with plateau.uncut() if plateau else torch.enable_grad():
                scheduler.step()
        if stopper(lambda: compute_validation_loss(model)):
            break
    stopper.restore_best()
    return model


def run_accelerate(stopper, epochs=EPOCHS):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION_STEPS), Net()
    model, optimizer, scheduler, loader = accelerator.prepare(
        model, *create_optimizer_and_scheduler(model), DataLoader(TRAIN, BATCH_SIZE)
    )
    stopper.watch(model, optimizer, epoch_length=EPOCH_LENGTH, max_epochs=epochs)
    plateau = stopper._controller.features.configured_plateau
    for _ in range(epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                with plateau.uncut() if plateau else torch.enable_grad():
                    scheduler.step()
                optimizer.zero_grad()
        if stopper(lambda: compute_validation_loss(model)):
            break
    stopper.restore_best()
    return model


def create_lightning_trainer(stopper, epochs=EPOCHS, callbacks=(), **options):
    quiet_options = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    callbacks = [*callbacks, lightning_integration.StoppingCallback(stopper)]
    trainer_options = quiet_options | {"accumulate_grad_batches": ACCUMULATION_STEPS} | options
    return lightning.Trainer(max_epochs=epochs, callbacks=callbacks, **trainer_options)


def run_lightning(stopper, epochs=EPOCHS, resume=None, val=None, **options):
    loaders = DataLoader(TRAIN, BATCH_SIZE), val or DataLoader(VAL, BATCH_SIZE)
    create_lightning_trainer(stopper, epochs, **options).fit(model := Net(), *loaders, ckpt_path=resume)
    return model


def create_hf_trainer(stopper, epochs=EPOCHS, val=VAL, callbacks=(), **options):
    trainer_options = {
        "per_device_train_batch_size": BATCH_SIZE,
        "gradient_accumulation_steps": ACCUMULATION_STEPS,
        "max_grad_norm": 0,
    }
    trainer_options |= {
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
    }
    arguments = transformers.TrainingArguments(
        "hf", num_train_epochs=epochs, use_cpu=True, disable_tqdm=True, **trainer_options | options
    )
    callbacks, model = [transformers_integration.StoppingCallback(stopper), *callbacks], Net()
    return transformers.Trainer(
        model,
        arguments,
        None,
        TRAIN,
        val,
        callbacks=callbacks,
        optimizers=create_optimizer_and_scheduler(model),
    )


def run_transformers(stopper, epochs=EPOCHS, resume=None, **options):
    (trainer := create_hf_trainer(stopper, epochs, **options)).train(resume)
    return trainer.model
