"""Fine-tune three pretrained models for six planned epochs: our callback against the Trainer's patience 2.

The Trainer's callback evaluates once an epoch, and ours selects its interval. The models are downloaded.
"""

import argparse
import re
import tempfile
from pydoc_data.topics import topics
from statistics import geometric_mean

import torch
import transformers
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments

from ignite_es.integrations.transformers import StoppingCallback
from ignite_es.reference import cifar10

TEXTS = [re.sub(r"\s+", " ", text) for text in sorted(set(topics.values()))]
TOKEN_COUNT = 24


def split_into_windows(name):
    """Return (token ids, index of the help topic) for Python's help topics."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    documents = tokenizer(TEXTS, add_special_tokens=False, verbose=False)["input_ids"]
    return [
        (ids[start : start + TOKEN_COUNT], index)
        for index, ids in enumerate(documents)
        for start in range(0, len(ids) - TOKEN_COUNT, TOKEN_COUNT)
    ]


def create_text_classifier():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    samples = [{"input_ids": ids, "labels": index % 4} for ids, index in split_into_windows(name)]
    return (
        transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=4),
        samples,
        800,
        1e-4,
    )


def create_language_model():
    name = "distilbert/distilgpt2"
    samples = [{"input_ids": ids, "labels": ids} for ids, _ in split_into_windows(name)]
    return transformers.AutoModelForCausalLM.from_pretrained(name), samples, 320, 1e-4


def create_image_classifier():
    images, labels = cifar10.load_images(None, train=False)
    images = torch.nn.functional.interpolate(images[:2000], 56, mode="bilinear")
    samples = [{"pixel_values": x, "labels": int(y)} for x, y in zip(images, labels, strict=False)]
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "facebook/dinov2-small", num_labels=10
    )
    return model, samples, 640, 2e-5


def fine_tune(create_task, seed, use_ignite_es):
    """Return the step count and the test loss."""
    transformers.set_seed(seed)
    model, samples, train_size, lr = create_task()
    samples = [samples[index] for index in torch.randperm(len(samples))]
    train, val, test = samples[:train_size], samples[train_size : train_size * 5 // 4], samples[-train_size:]
    options = {"save_strategy": "no"}
    if not use_ignite_es:
        options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
        options |= {"metric_for_best_model": "loss", "save_total_limit": 1, "save_only_model": True}
    with tempfile.TemporaryDirectory() as directory:
        arguments = TrainingArguments(
            directory,
            num_train_epochs=6,
            learning_rate=lr,
            per_device_train_batch_size=16,
            seed=seed,
            use_cpu=True,
            disable_tqdm=True,
            **options,
        )
        callback = StoppingCallback() if use_ignite_es else EarlyStoppingCallback(2)
        trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=val, callbacks=[callback])
        trainer.remove_callback(transformers.PrinterCallback)
        steps = trainer.train().global_step
        return steps, trainer.predict(test, ignore_keys=["logits", "past_key_values"]).metrics["test_loss"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    transformers.logging.set_verbosity_error()
    step_ratios, loss_ratios = [], []
    for seed in parser.parse_args().seeds:
        for create_task in (create_text_classifier, create_language_model, create_image_classifier):
            steps, loss = fine_tune(create_task, seed, use_ignite_es=True)
            baseline_steps, baseline_loss = fine_tune(create_task, seed, use_ignite_es=False)
            step_ratios.append(baseline_steps / steps)
            loss_ratios.append(loss / baseline_loss)
            name = create_task.__name__.removeprefix("create_")
            losses = f"test loss {loss:.3f} for {baseline_loss:.3f}"
            print(f"{name}, seed {seed}: {steps} steps for {baseline_steps}, {losses}", flush=True)
    print(f"{geometric_mean(step_ratios):.2f}x fewer steps, test loss {geometric_mean(loss_ratios) - 1:+.1%}")
