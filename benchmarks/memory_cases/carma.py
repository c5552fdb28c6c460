"""An fp32 epoch with validation on ImageNet or CIFAR-100, as itu-rad/CARMA measured it."""

import timm
import torch
import torchvision
from case import read
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

case = read()


def loader(samples):
    images = torch.zeros(case.image).expand(samples, *case.image)
    return DataLoader(TensorDataset(images, torch.zeros(samples, dtype=torch.long)), case.batch)


training, validation = map(loader, (50_000, 10_000) if case.image[1] == 32 else (1_281_167, 50_000))
create = timm.create_model if case.library == "timm" else torchvision.models.get_model
model = create(case.model, **case.model_args).cuda()
model(torch.rand(2, *case.image).cuda())  # the source prints a summary of the layers first
optimizer = getattr(torch.optim, case.optimizer)(model.parameters())

for x, labels in training:
    x, labels = x.cuda(), labels.cuda()
    optimizer.zero_grad()
    output = model(x)
    loss = cross_entropy(output, labels)
    loss.backward()
    optimizer.step()

model.eval()
with torch.no_grad():
    for x, labels in validation:
        x, labels = x.cuda(), labels.cuda()
        output = model(x)
        loss = cross_entropy(output, labels)
