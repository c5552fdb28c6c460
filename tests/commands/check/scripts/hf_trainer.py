"""Hugging Face's Trainer, with accumulation, warm-up and its own checkpoints."""

import argparse

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)

sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
config = BertConfig(vocab_size=64, num_hidden_layers=1, max_position_embeddings=64, **sizes)
mask = torch.ones(12, dtype=torch.long)
data = [
    {"input_ids": torch.randint(1, 64, (12,)), "attention_mask": mask, "labels": index % 2}
    for index in range(32)
]
options = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    max_steps=7,
    warmup_steps=2,
    save_steps=3,
    seed=args.seed,
    report_to=[],
)
trainer = Trainer(BertForSequenceClassification(config), options, train_dataset=data)
trainer.train(resume_from_checkpoint=args.resume)
