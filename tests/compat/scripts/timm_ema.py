"""As timm's own training script does it: its prefetching loader, mixup, AMP and an EMA."""

import timm
import torch
from PIL import Image
from timm.data import Mixup, create_loader
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3, NativeScaler, accuracy


class Photos(torch.utils.data.Dataset):
    transform = None

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return self.transform(Image.new("RGB", (40, 40), index % 255)), index % 10


model = (
    timm.create_model("test_resnet", num_classes=10).cuda().to(memory_format=torch.channels_last)
)
ema = ModelEmaV3(model, decay=0.999)
optimizer = create_optimizer_v2(model, "adamw", lr=1e-3)
scaler, mixup, criterion = NativeScaler(), Mixup(0.2, num_classes=10), SoftTargetCrossEntropy()
loading = {"num_workers": 0, "persistent_workers": False, "use_multi_epochs_loader": True}
train = create_loader(Photos(), (3, 32, 32), 16, is_training=True, re_prob=0.25, **loading)
valid = create_loader(Photos(), (3, 32, 32), 16, **loading)

for epoch in range(300):
    model.train()
    for images, labels in train:
        images, targets = mixup(images, labels)
        with torch.autocast("cuda"):
            loss = criterion(model(images), targets)
        optimizer.zero_grad()
        scaler(loss, optimizer, clip_grad=1.0, parameters=model.parameters())
        ema.update(model)
    with torch.inference_mode():
        for images, labels in valid:
            (top1,) = accuracy(ema.module(images), labels)
    torch.save({"model": model.state_dict(), "ema": ema.module.state_dict()}, "last.pt")
    print(epoch, top1.item())
