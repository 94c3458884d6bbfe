"""An ordinary LightningModule on a pipeline. Only the strategy is new, and the checkpoint loads without it.

python examples/lightning_module.py run
"""

import sys

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Accuracy

from stagewise.integrations.lightning import PipelineStrategy


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(6))
        self.head, self.accuracy = nn.Linear(32, 4), Accuracy("multiclass", num_classes=4)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)

    def training_step(self, batch):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.accuracy(self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        print(f"loss {metrics['loss']:.3f} accuracy {metrics['accuracy']:.2f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def loader(rows):
    x = torch.randn(rows, 32)
    return DataLoader(TensorDataset(x, x[:, :4].argmax(1)), batch_size=16, shuffle=rows > 128)


L.seed_everything(0)
trainer = L.Trainer(
    strategy=PipelineStrategy(),
    accumulate_grad_batches=8,  # these batches are the microbatches
    max_epochs=3,
    default_root_dir=sys.argv[1],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Classifier(), loader(1024), loader(128))
plain = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
print(plain(torch.eye(32)[:4] * 3).argmax(1))
