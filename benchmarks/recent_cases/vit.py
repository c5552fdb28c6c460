"""A compiled ViT-H with each of torchao's compared optimizers. The argument is JSON."""

import json
import sys
from types import SimpleNamespace

import timm
import torch

case = SimpleNamespace(**json.loads(sys.argv[1]))
CLASSES = 45

with torch.device("cuda"):
    model = timm.create_model("vit_huge_patch14_224", num_classes=CLASSES)
    images = torch.randn(case.batch, 3, case.length, case.length)
    labels = torch.randint(CLASSES, (case.batch,))
model.compile(fullgraph=True)
if case.optimizer == "bnb":
    from bitsandbytes.optim import AdamW8bit

    optimizer = AdamW8bit(model.parameters())
elif case.optimizer == "ao":
    from torchao.optim import AdamW8bit

    optimizer = AdamW8bit(model.parameters())
else:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(3):
    with torch.autocast("cuda", torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
