"""Early stopping on custom Ignite engines, with a checkpoint from which the run resumes after a restart."""

from pathlib import Path

import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint, DiskSaver
from ignite.metrics import Accuracy, Loss
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from ignite_es import EarlyStopping, StoppingEvents, TensorBoardCurves

torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
train, val = random_split(TensorDataset(torch.tensor(pixels).float() / 16, torch.tensor(labels)), [0.8, 0.2])
train_loader, val_loader = DataLoader(train, 64, shuffle=True), DataLoader(val, 256)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer, loss = torch.optim.Adam(model.parameters(), 0.01), nn.CrossEntropyLoss()
trainer = create_supervised_trainer(model, optimizer, loss)
evaluator = create_supervised_evaluator(model, {"loss": Loss(loss), "accuracy": Accuracy()})
trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val_loader))

output_directory = Path("runs/examples/own_engines")
stopper = EarlyStopping(patience=5, verbose=True)
stopper.attach(trainer, evaluator, model, checkpoint_dir=output_directory)

# The rest of the setup is optional: TensorBoard curves, a stopper event, and a checkpoint to resume from.
TensorBoardCurves(output_directory).attach(stopper, optimizer)
trainer.add_event_handler(StoppingEvents.STOPPED, lambda: print(f"Stopping: {stopper.reason}"))
state = {"model": model, "optimizer": optimizer, "trainer": trainer, "stopper": stopper}
# Added after the validation handler, to include that check. Two files, as Ignite deletes before it writes.
save_state = Checkpoint(state, DiskSaver(output_directory, require_empty=False), n_saved=2)
trainer.add_event_handler(Events.EPOCH_COMPLETED, save_state)
if checkpoint_paths := sorted(
    output_directory.glob("checkpoint_*.pt"), key=lambda path: int(path.stem.split("_")[1])
):
    Checkpoint.load_objects(state, torch.load(checkpoint_paths[-1], weights_only=True))

trainer.run(train_loader, max_epochs=100)
accuracy = evaluator.run(val_loader).metrics["accuracy"]
print(f"Best epoch {stopper.best_epoch}, validation accuracy {accuracy:.3f}, weights in {stopper.best_path}")
