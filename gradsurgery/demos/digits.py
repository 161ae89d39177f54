"""Two small models for the 8x8 handwritten digits that come with scikit-learn."""

import torch
import torch.nn.functional as F
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from gradsurgery.demos.config import Settings
from gradsurgery.demos.task import Task

PIXELS, CLASSES, BRIGHTEST = 64, 10, 16
HELD_OUT = 360


class _Digits(Task):
    """A task on the digits, split into training and held-out images."""

    def __init__(self, settings: Settings) -> None:
        images, labels = map(torch.from_numpy, load_digits(return_X_y=True))
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))  # One split for all seeds.
        images, labels = images[order].float() / BRIGHTEST, labels[order]
        super().__init__(settings, TensorDataset(images[HELD_OUT:], labels[HELD_OUT:]))
        self.held_out = images[:HELD_OUT], labels[:HELD_OUT]


class Binarize(nn.Module):
    """The sign of each element. Its gradient is 0 everywhere."""

    def forward(self, x: Tensor) -> Tensor:
        return x.sign()


class Bottleneck(_Digits):
    """Classifies through 8 binary units. Left alone, the encoder before them never learns."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.encoder = nn.Sequential(
            nn.Linear(PIXELS, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 8), nn.BatchNorm1d(8)
        )
        self.binarize = Binarize()
        self.head = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, CLASSES))

    def classify(self, images: Tensor) -> Tensor:
        return self.head(self.binarize(self.encoder(images)))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.classify(images), labels)

    def scores(self) -> dict[str, float]:
        images, labels = self.held_out
        return {"accuracy": _accuracy(self.classify(images), labels)}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.SGD(self.parameters(), self.settings.learning_rate, momentum=0.9)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.settings.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


class TwoTasks(_Digits):
    """Names the digit and redraws it from the same 8 features. The drawing's loss is far larger than the name's."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.trunk = nn.Sequential(nn.Linear(PIXELS, 128), nn.ReLU(), nn.Linear(128, 8))
        self.classify = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, CLASSES))
        self.redraw = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, PIXELS))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features = self.trunk(images)
        errors = (self.redraw(features) - images) * BRIGHTEST  # In the data's own grey levels.
        return F.cross_entropy(self.classify(features), labels) + errors.square().sum(1).mean()

    def scores(self) -> dict[str, float]:
        images, labels = self.held_out
        features = self.trunk(images)
        error = F.mse_loss(self.redraw(features), images).sqrt() * BRIGHTEST
        return {"accuracy": _accuracy(self.classify(features), labels), "pixel_error": float(error)}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.settings.learning_rate)


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return float((logits.argmax(1) == labels).float().mean())
