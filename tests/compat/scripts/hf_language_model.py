"""Trains a small Llama, with options for LoRA, a mixture of experts and a streamed data set."""

import argparse
import itertools

import torch
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    MixtralConfig,
    Trainer,
    TrainingArguments,
)

parser = argparse.ArgumentParser()
parser.add_argument("--vocabulary", type=int, default=512)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--experts", help="the implementation: eager, batched_mm or grouped_mm")
parser.add_argument("--attention", default="sdpa")
parser.add_argument("--stream", action="store_true")
parser.add_argument("--metrics", action="store_true")
parser.add_argument("--eval-accumulation-steps", type=int)
parser.add_argument("--optim", default="adamw_torch")
options = parser.parse_args()


def sample(index):
    ids = (torch.arange(64) * 31 + index) % options.vocabulary
    return {"input_ids": ids, "labels": ids}


class Text(torch.utils.data.Dataset):
    def __len__(self):
        return 8192

    def __getitem__(self, index):
        return sample(index)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(sample, itertools.count())


def accuracy(prediction):
    return {"accuracy": (prediction.predictions[:8].argmax(-1) == prediction.label_ids[:8]).mean()}


shape = {
    "vocab_size": options.vocabulary,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
if options.experts:
    config = MixtralConfig(**shape, num_local_experts=4)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=options.experts)
else:
    config = LlamaConfig(**shape)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=options.attention)
if options.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=4, task_type="CAUSAL_LM"))

args = TrainingArguments(
    "runs",
    max_steps=100_000,
    eval_strategy="steps",
    eval_steps=500,
    save_steps=1000,
    bf16=True,
    optim=options.optim,
    gradient_checkpointing=options.lora,
    eval_accumulation_steps=options.eval_accumulation_steps,
)
trainer = Trainer(
    model=model,
    args=args,
    train_dataset=Stream() if options.stream else Text(),
    eval_dataset=Text(),
    compute_metrics=accuracy if options.metrics else None,
)
trainer.train()
trainer.save_model("final")
print("trained to step", trainer.state.global_step)
