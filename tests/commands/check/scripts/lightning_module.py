"""Lightning, with validation and its own checkpoints."""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
lightning.seed_everything(args.seed)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)]


data = torch.utils.data.TensorDataset(torch.randn(24, 8), torch.randint(3, (24,)))
loader = torch.utils.data.DataLoader(data, batch_size=6)
saving = ModelCheckpoint("out", save_last=True)
trainer = lightning.Trainer(max_epochs=3, callbacks=[saving], logger=False)
trainer.fit(Classifier(), loader, loader, ckpt_path=args.resume)
