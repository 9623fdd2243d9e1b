"""Train a LoRA adapter on a language model, checkpoint only the adapter, and save it for `peft`.

    python scripts/examples/lora.py distilbert/distilgpt2

To avoid downloading a dataset, it trains on the paragraphs of Python's built-in help.
"""

import sys
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from ignite_es import EarlyStopping, Task, fit


def task(model_name):
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    paragraphs = sorted(
        {" ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n")}
    )
    texts = [text for text in paragraphs if len(text) > 150][:80]
    samples = [tokenizer(text, truncation=True, max_length=64) for text in texts]
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    config = LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_name), config)
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], 3e-3
    )
    loader = DataLoader(samples, 4, shuffle=True, collate_fn=collate)
    return Task(model=model, train=loader, val=0.2, optimizer=optimizer, name="lora")


def main(model_name):
    result = fit(lambda: task(model_name), EarlyStopping(2, keep="trainable"), max_epochs=10, seed=0)
    result.model.save_pretrained(result.run_dir / "adapter")  # The model holds its best weights.
    return result


if __name__ == "__main__":
    main(sys.argv[1])
