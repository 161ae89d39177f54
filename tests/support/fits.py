"""Real Trainers on a small model, and readers for what they log."""

from collections import defaultdict

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import Logger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(pl.LightningModule):
    """encoder -> act -> head, from the same seed each time."""

    def __init__(self, optimizer=torch.optim.SGD, **options):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(1)
            self.encoder, self.act, self.head = nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2)
        self.optimizer_class, self.options = optimizer, {"lr": 0.05} | options

    def forward(self, x):
        return self.head(self.act(self.encoder(x)))

    def training_step(self, batch, index):
        loss = nn.functional.mse_loss(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), **self.options)


def dataset(size=64):
    generator = torch.Generator().manual_seed(2)
    return TensorDataset(torch.randn(size, 6, generator=generator), torch.randn(size, 2, generator=generator))


def batches(size=64, batch_size=8):
    return DataLoader(dataset(size), batch_size=batch_size)


class Recorder(Logger):
    """Keeps scalars as `curves[tag][step]`."""

    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.curves = defaultdict(dict)

    def log_metrics(self, metrics, step=None):
        for tag, value in metrics.items():
            assert tag == "epoch" or step not in self.curves[tag], f"{tag} was logged twice at step {step}"
            self.curves[tag][step] = float(value)

    def log_hyperparams(self, params):
        pass


QUIET = {
    "accelerator": "cpu",
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
    "log_every_n_steps": 1,
    "max_epochs": 1,
}


def trainer_with(*callbacks, **options):
    """Logs each step to a Recorder, unless told otherwise."""
    return pl.Trainer(callbacks=list(callbacks), **QUIET | {"logger": Recorder()} | options)


def fit(model, *callbacks, data=None, ckpt_path=None, **options):
    trainer = trainer_with(*callbacks, **options)
    trainer.fit(model, batches() if data is None else data, ckpt_path=ckpt_path)
    return trainer


def weights(model):
    return {name: one.detach().clone() for name, one in model.named_parameters()}


def event_curves(log_dir):
    """The scalars in real TensorBoard event files, as `curves[tag][step]`."""
    events = EventAccumulator(str(log_dir), size_guidance={"scalars": 0}).Reload()
    return {tag: {one.step: one.value for one in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
