"""DistilBERT from the hub as a BIO token classifier.

trainprobe check examples/distilbert_ner.py:job --batch-size 16
"""

import functools

import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

import trainprobe

NAME = "distilbert/distilbert-base-uncased"
LENGTH = 64
LABELS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
IGNORED = -100
SENTENCES = [
    ("Ada Lovelace was born in London", "B-PER I-PER O O O B-LOC"),
    ("The ferry leaves Buenos Aires at noon", "O O O B-LOC I-LOC O O"),
    ("Marie Curie moved from Warsaw to Paris", "B-PER I-PER O O B-LOC O B-LOC"),
    ("It rained all week", "O O O O"),
]


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(NAME)


def model():
    return AutoModelForTokenClassification.from_pretrained(NAME, id2label=dict(enumerate(LABELS)))


def batch(n):
    chosen = [SENTENCES[index] for index in torch.randint(len(SENTENCES), (n,))]
    encoded = tokenizer()(
        [text.split() for text, _ in chosen],
        is_split_into_words=True,
        padding="max_length",
        max_length=LENGTH,
        return_tensors="pt",
    )
    labels = [
        [IGNORED if word is None else LABELS.index(tags.split()[word]) for word in words]
        for (_, tags), words in zip(chosen, map(encoded.word_ids, range(n)), strict=True)
    ]
    inputs = {name: encoded[name] for name in ("input_ids", "attention_mask")}
    return inputs | {"labels": torch.tensor(labels)}


job = trainprobe.Job(
    model=model,
    batch=batch,
    optimizer=lambda params: torch.optim.AdamW(params, lr=5e-5),
    tokenizer=tokenizer,
)
