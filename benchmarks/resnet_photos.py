"""ResNet-50 on a folder of photographs, with validation: resnet_photos.py FOLDER --batch-size N"""

import argparse

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--batch-size", type=int)
args = parser.parse_args()

crop = transforms.Compose([transforms.RandomResizedCrop(224), transforms.ToTensor()])
training, validation = (
    DataLoader(datasets.ImageFolder(f"{args.folder}/{part}", crop), args.batch_size, num_workers=2)
    for part in ("train", "val")
)
model = models.resnet50().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for epoch in range(10):
    model.train()
    for images, labels in training:
        optimizer.zero_grad()
        F.cross_entropy(model(images.cuda()), labels.cuda()).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        loss = sum(F.cross_entropy(model(x.cuda()), y.cuda()).item() for x, y in validation)
    print(epoch, loss)
    torch.save(model.state_dict(), "last.pt")
