"""Small runs of Lightning, which a test makes once unmodified and once on a pipeline.

As a script, this makes runs in the processes of a job: `lightning_runs.py FOLDER RUN...`, with each run as JSON.
"""

import json
import os
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stagewise.integrations.lightning import PipelineStrategy


class Classifier(L.LightningModule):
    """It uses what modules commonly do: hyperparameters, metrics, a list of outputs, and the trainer's counts."""

    def __init__(self, smoothing=0.1):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4)))
        self.head, self.temperature = nn.Linear(6, 3), nn.Parameter(torch.ones(()))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.scores = torchmetrics.MetricCollection([torchmetrics.F1Score("multiclass", num_classes=3)])
        self.outputs, self.seen = [], []

    def forward(self, x):
        return self.head(self.blocks(x)) * self.temperature

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1], label_smoothing=self.hparams.smoothing)
        loss = loss + 0.1 * (1 + self.current_epoch) * self.penalty * logits.std(0).sum()
        self.accuracy(logits, batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log_dict({"accuracy": self.accuracy, "at": float(self.global_step + batch_idx)}, on_epoch=True)
        self.seen.append([batch_idx, len(logits), loss.item()])
        return {"loss": loss, "largest": logits.max()}

    def on_train_epoch_start(self):
        self.penalty = 1 + self.current_epoch

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.outputs.append(logits)
        self.scores.update(logits, batch[1])
        self.log("val_loss", F.cross_entropy(logits, batch[1]), sync_dist=True)

    def on_validation_epoch_end(self):
        self.log_dict(self.scores.compute() | {"spread": torch.cat(self.outputs).std()}, sync_dist=True)
        self.outputs.clear()
        self.scores.reset()

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0]).softmax(-1)

    def configure_optimizers(self):
        groups = [{"params": self.blocks.parameters()}, {"params": [*self.head.parameters(), self.temperature]}]
        optimizer = torch.optim.AdamW(groups, lr=0.05)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.1], total_steps=40)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.logs, self.experiment = [], []

    def log_metrics(self, metrics, step=None):
        self.logs.append(metrics | {"step": step})

    def log_hyperparams(self, params):
        pass


def loader(count, shuffle=False):
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(count, 6, generator=generator)
    return DataLoader(TensorDataset(x, x[:, :3].argmax(-1)), batch_size=4, shuffle=shuffle)


def trainer_for(folder, options=None, **settings):
    """With `options`, the trainer has a pipeline."""
    defaults = {"max_epochs": 2, "accumulate_grad_batches": 3, "gradient_clip_val": 0.3, "log_every_n_steps": 1}
    defaults |= {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    if options is not None:
        defaults["strategy"] = PipelineStrategy(**{"timeout": 60} | options)
    return L.Trainer(default_root_dir=folder, logger=Recorder(), **defaults | settings)


def outcome(trainer, module=None, resume=None, shuffle=True):
    """Fit on 30 rows, which end in a short batch and a short window. Return the weights, logs and hooks' values."""
    module = module or Classifier()
    torch.manual_seed(1)
    trainer.fit(module, loader(30, shuffle), loader(10), ckpt_path=resume)
    return dict(module.state_dict()), trainer.logger.logs, module.seen


def assert_same_outcome(got, expected, tolerance=1e-9):
    assert [sorted(log) for log in got[1]] == [sorted(log) for log in expected[1]]
    for got_log, expected_log in zip(got[1], expected[1], strict=True):
        assert got_log == pytest.approx(expected_log, rel=max(tolerance, 1e-6))  # Lightning logs in float32
    torch.testing.assert_close(got[::2], expected[::2], rtol=tolerance, atol=tolerance)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    for run in map(json.loads, sys.argv[2:]):
        name, resume = run.pop("name"), run.pop("resume", None)
        trainer = trainer_for(Path(sys.argv[1], name), **run)
        result = outcome(trainer, resume=resume)
        trainer.save_checkpoint(Path(sys.argv[1], f"{name}.ckpt"))
        torch.save(result, Path(sys.argv[1], f"{name}-{os.environ.get('RANK', os.environ['LOCAL_RANK'])}.pt"))
        trainer.strategy.barrier()
