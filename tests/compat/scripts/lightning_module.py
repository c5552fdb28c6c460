"""A Lightning classifier. Arguments such as max_epochs=3 go to the Trainer."""

import ast
import importlib
import sys

import torch
import torchmetrics
from data import Images, small_cnn
from torch.utils.data import DataLoader

options = {k: ast.literal_eval(v) for k, v in (word.split("=") for word in sys.argv[1:])}
L = importlib.import_module("pytorch_lightning" if options.pop("old", 0) else "lightning.pytorch")


class Classifier(L.LightningModule):
    def __init__(self, rate=1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.net = small_cnn()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def training_step(self, batch, index):
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        logits = self.net(batch[0])
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy)
        self.log("val_loss", torch.nn.functional.cross_entropy(logits, batch[1]))

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            print("validated in epoch", self.current_epoch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 10)]


if steps := options.pop("save_steps", None):
    callbacks = [L.callbacks.ModelCheckpoint(every_n_train_steps=steps)]
elif options.get("enable_checkpointing", True):
    callbacks = [
        L.callbacks.ModelCheckpoint(monitor="val_loss", save_last=True),
        L.callbacks.EarlyStopping("val_loss", patience=5),
    ]
else:
    callbacks = []
train = DataLoader(Images(options.pop("images", 64_000)), batch_size=32, shuffle=True)
trainer = L.Trainer(accelerator="gpu", precision="16-mixed", callbacks=callbacks, **options)
trainer.fit(Classifier(), train, DataLoader(Images(10_000), batch_size=64))
if callbacks:
    Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
print("fitted")
