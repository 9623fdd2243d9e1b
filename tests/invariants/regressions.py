"""Scenarios that have violated an invariant. The property test always runs them."""

from tests.invariants.scenario import Scenario

REGRESSIONS = {
    # Non-interference.
    "max_norm embedding is refused": Scenario("plain", "max norm", average=True),
    "Lightning trains on from the average after the user's EMA swap": Scenario(
        "lightning", average=0.5, user_ema=True
    ),
    "Lightning's logger misses the final validation": Scenario("lightning", average=0.5),
    "the Trainer's log misses the final validation": Scenario("transformers", average=0.5),
    "UsageError replaces an exception that is raised while the user's EMA is swapped in": Scenario(
        "lightning", average=0.5, fault="interrupt in validation", user_ema=True
    ),
    # Score integrity.
    "a scored Checkpoint saves the rewound weights": Scenario(
        "ignite", plateau="rewind", validation_interval=2, divergence_epoch=2, checkpoints="monitored"
    ),
    "raw weights are saved for the score of the user's EMA": Scenario("plain", user_ema=True),
    "keep='trainable' omits an EMA teacher": Scenario(
        "plain", "mean teacher", keep="trainable", divergence_epoch=2
    ),
    "averaging undoes pruning": Scenario("plain", average=0.5, constraint="prune", divergence_epoch=2),
    "toggled parameters are not averaged": Scenario("lightning", average=0.5, optimizers="toggled"),
    "loss parameters are not restored": Scenario("transformers", loss_parameters=True, divergence_epoch=2),
    "Lightning's trailing steps are discarded": Scenario("lightning", validation_interval=2),
    "an engine's trailing steps are discarded": Scenario("ignite", validation_interval=2),
    "a monitored best_model_path is not the best": Scenario(
        "lightning", average=0.5, checkpoints="monitored"
    ),
    "an unmonitored best_model_path has the last weights": Scenario(
        "lightning", checkpoints="latest", divergence_epoch=2
    ),
    "a later callback saves raw weights with the average's score": Scenario(
        "lightning", average=0.5, divergence_epoch=2, max_epochs=9
    ),
    "save_total_limit deletes the best checkpoint": Scenario(
        "transformers", checkpoints="latest", divergence_epoch=2
    ),
    "an earlier on_train_end exports the last weights": Scenario("transformers", divergence_epoch=2),
    "the Trainer has the last weights after Ctrl-C": Scenario("transformers", fault="interrupt"),
    # Isolation.
    "folds share a best": Scenario("plain", follow_up="same stopper and model"),
    "a second fit replaces the file at path": Scenario("lightning", storage="path", follow_up="same stopper"),
    "two runs merge in TensorBoard": Scenario("plain", tensorboard=True, follow_up="new stopper"),
    "an existing best-checkpoint directory is overwritten": Scenario(
        "transformers",
        average=True,
        storage="path only",
        divergence_epoch=2,
        checkpoints="before validation",
        foreign_files="beside",
        follow_up="resume after completion",
    ),
    "watch misses a reinitialization that increases the norm": Scenario(
        "plain", "max norm", follow_up="same stopper and model"
    ),
    # Resume.
    "a resume from before the first check moves the curve to run_2": Scenario(
        "lightning",
        tensorboard=True,
        validation_interval=2,
        checkpoints="before validation",
        follow_up="resume after interrupt",
    ),
    "a resumed run that ends before its first check discards its steps": Scenario(
        "plain",
        validation_interval=2,
        fault="terminate",
        checkpoints="every epoch",
        follow_up="resume after interrupt",
    ),
    "a continued run rewinds to the first part's final validation": Scenario(
        "lightning",
        "mean teacher",
        seed=3,
        plateau="rewind",
        storage="path",
        validation_interval=2,
        divergence_epoch=2,
        checkpoints="every epoch",
        follow_up="resume after completion",
        split_epoch=3,
    ),
    "a prediction with max_norm makes a continued run start from the user's EMA": Scenario(
        "lightning", "max norm", seed=1, user_ema=True, follow_up="continue"
    ),
    "the validation that follows a resume reads only its first batch": Scenario(
        "lightning", checkpoints="before validation", follow_up="resume after interrupt"
    ),
    "a resumed run rewinds to a best from after its checkpoint": Scenario(
        "transformers",
        plateau="rewind",
        storage="path",
        divergence_epoch=2,
        checkpoints="before validation",
        follow_up="resume after interrupt",
        split_epoch=3,
        lost_steps=6,
    ),
    "a continued run starts from the best weights": Scenario(
        "ignite", divergence_epoch=2, follow_up="continue", split_epoch=3
    ),
    "a final checkpoint resumes from the best weights": Scenario(
        "ignite",
        divergence_epoch=2,
        checkpoints="every epoch",
        follow_up="resume after completion",
        split_epoch=3,
    ),
    "TensorBoard repeats steps after a resume": Scenario(
        "ignite",
        tensorboard=True,
        checkpoints="every epoch",
        follow_up="resume after interrupt",
        lost_steps=6,
    ),
    "the Trainer skips a check after a resume": Scenario(
        "transformers",
        divergence_epoch=2,
        checkpoints="before validation",
        follow_up="resume after interrupt",
    ),
}
