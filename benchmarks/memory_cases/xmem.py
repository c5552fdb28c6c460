"""Four fp32 steps of a torchvision model, as Stone-ResearchLife/xMem measured them."""

import torch
import torchvision
from case import read

case = read()
model = torchvision.models.get_model(case.model, **case.model_args).cuda()
optimizer = getattr(torch.optim, case.optimizer)(model.parameters(), lr=1e-3)
clears_first = case.zero_grad == "before_forward"

for _ in range(4):
    x, labels = torch.empty(case.batch, *case.image), torch.zeros(case.batch, dtype=torch.long)
    if clears_first:
        optimizer.zero_grad()
    x, labels = x.cuda(), labels.cuda()
    output = model(x)
    loss = torch.nn.functional.cross_entropy(output, labels)
    if not clears_first:
        optimizer.zero_grad()
    loss.backward()
    optimizer.step()
