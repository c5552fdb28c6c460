"""Fine-tunes a small BERT with the Trainer. Takes any of TrainingArguments' flags."""

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)


class Reviews(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        length = 96 if index == 77 else 8 + index * 7 % 24
        return {"input_ids": torch.full((length,), 1 + index % 900), "labels": index % 2}


def pad(samples):
    ids = torch.nn.utils.rnn.pad_sequence([s["input_ids"] for s in samples], batch_first=True)
    labels = torch.tensor([s["labels"] for s in samples])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
config = BertConfig(
    vocab_size=1000,
    hidden_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=64,
)
trainer = Trainer(
    model=BertForSequenceClassification(config),
    args=args,
    train_dataset=Reviews(8000),
    eval_dataset=Reviews(2000),
    data_collator=pad,
    compute_metrics=accuracy,
)
trainer.train()
print("trained to step", trainer.state.global_step)
