"""Train BERT-base as a token classifier on random tokens. Nothing is downloaded."""

import argparse

import torch
from transformers import BertConfig, BertForTokenClassification


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--attention", choices=["eager", "sdpa"], default="sdpa")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()

    config = BertConfig(num_labels=9, attn_implementation=args.attention)
    model = BertForTokenClassification(config).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    shape = (args.batch_size, args.seq_len)
    for step in range(args.steps):
        tokens = torch.randint(1, config.vocab_size, shape).cuda()
        labels = torch.randint(config.num_labels, shape).cuda()
        optimizer.zero_grad()
        loss = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=labels).loss
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
