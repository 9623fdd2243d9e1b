"""Fine-tune a Hugging Face classifier. Its batches and built-in loss need no adapter code.

    python scripts/examples/text_classifier.py sentence-transformers/all-MiniLM-L6-v2

To avoid downloading a dataset, it predicts which scikit-learn package a docstring sentence is from.
"""

import inspect
import sys

import torch
from sklearn import cluster, linear_model, metrics
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from ignite_es import Task, fit


def extract_sentences(package):
    texts = (inspect.getdoc(getattr(package, name)) or "" for name in package.__all__)
    unique_sentences = {" ".join(sentence.split()) for text in texts for sentence in text.split(". ")}
    return sorted(sentence for sentence in unique_sentences if 40 < len(sentence) < 200)[::2][:200]


def create_samples(tokenizer):
    texts_by_label = enumerate(map(extract_sentences, (cluster, linear_model, metrics)))
    return [
        {**tokenizer(text, truncation=True), "labels": label}
        for label, texts in texts_by_label
        for text in texts
    ]


def task(model, tokenizer):
    loader = DataLoader(
        create_samples(tokenizer), 8, shuffle=True, collate_fn=DataCollatorWithPadding(tokenizer)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    return Task(
        model=model, train=loader, val=0.2, optimizer=optimizer, metrics={"accuracy": metrics.accuracy_score}
    )


def main(model_name):
    model = AutoModelForSequenceClassification.from_pretrained(model_name, num_labels=3)
    return fit(
        task(model, AutoTokenizer.from_pretrained(model_name)),
        accumulate=2,
        clip_norm=1.0,
        max_epochs=8,
        seed=0,
    )


if __name__ == "__main__":
    main(sys.argv[1])
