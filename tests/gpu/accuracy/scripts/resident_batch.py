"""Steps on one batch that stays on the card, as timm, Lambda and NeuSight timed them."""

import json
import sys
from types import SimpleNamespace

import timm
import torch
import transformers

case = SimpleNamespace(**json.loads(sys.argv[1]))
torch.backends.cudnn.benchmark = True
with torch.device("cuda"):
    labels = torch.zeros(case.batch, dtype=torch.long)
    if case.model == "bert-large":
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
        config = transformers.BertConfig(**sizes, num_hidden_layers=24, attn_implementation="eager")
        model = transformers.BertForSequenceClassification(config)
        x = torch.zeros(case.batch, 512, dtype=torch.long)
    else:
        layout = torch.channels_last if case.channels_last else torch.contiguous_format
        model = timm.create_model(case.model).to(memory_format=layout)
        x = torch.empty(case.batch, 3, 224, 224, memory_format=layout).normal_()

model.train(case.trains)
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9) if case.trains else None
for _ in range(4):
    with torch.set_grad_enabled(case.trains), torch.autocast("cuda", enabled=case.amp):
        output = model(x)
        loss = torch.nn.functional.cross_entropy(output, labels) if optimizer else None
    if optimizer:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
