"""A word-level language model, trained by truncated backpropagation."""

import math

import torch
from torch import nn

WORDS, SPAN = 2000, 35


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 128)
        self.lstm = nn.LSTM(128, 128, 2, dropout=0.2)
        self.decode = nn.Linear(128, WORDS)
        self.decode.weight = self.embed.weight

    def forward(self, words, state):
        output, state = self.lstm(self.embed(words), state)
        return self.decode(output).flatten(0, 1), state


def losses(text):
    state = None
    for start in range(0, len(text) - 1, SPAN):
        span = min(SPAN, len(text) - 1 - start)
        logits, state = model(text[start : start + span], state)
        state = tuple(part.detach() for part in state)
        yield nn.functional.cross_entropy(logits, text[start + 1 : start + 1 + span].flatten())


model = Model().cuda()
train, valid = (torch.randint(WORDS, (rows, 20)).cuda() for rows in (100_000, 1_000))
best = math.inf
for epoch in range(40):
    model.train()
    for loss in losses(train):
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for weight in model.parameters():
            weight.data.add_(weight.grad, alpha=-20)
    model.eval()
    with torch.no_grad():
        score = sum(loss.item() for loss in losses(valid))
    print(epoch, score)
    if score < best:
        best = score
        torch.save(model, "model.pt")
torch.load("model.pt", weights_only=False).lstm.flatten_parameters()
