"""Readers for what a fit leaves in TensorBoard and CSV files, apart from plain scalars."""

import csv
import io
from collections import defaultdict
from pathlib import Path

import numpy as np
import yaml
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from gradsurgery import GradSurgery


def board(kind=TensorBoardLogger, **options):
    return kind("boards", default_hp_metric=False, **options)


def edited_at(configs):
    """A callback whose rules are `configs[step]` from each step on."""
    revisions = [{"step": step, "config": {"rules": {}} | config} for step, config in configs.items()]
    Path("history.yaml").write_text(yaml.safe_dump({"version": 1, "revisions": revisions}, sort_keys=False))
    return GradSurgery.replay("history.yaml")


def events_of(logger):
    files = sorted(Path(logger.log_dir).glob("events.*"))
    return [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]


def written(logger, field):
    """`written[tag][step]`, for the values of one type: `histo`, `image` or `tensor`."""
    found = defaultdict(dict)
    for event in events_of(logger):
        for value in event.summary.value:
            if value.HasField(field):
                found[value.tag][event.step] = getattr(value, field)
    return dict(found)


def texts_of(logger):
    tensors = written(logger, "tensor")
    return {
        step: one.string_val[0].decode()
        for tag in tensors
        for step, one in tensors[tag].items()
        if "gradsurgery/" in tag
    }


def charts_of(logger):
    """The regular expressions of each chart in the last layout, by its title."""
    layouts = written(logger, "tensor")["custom_scalars__config__"]
    layout = Layout.FromString(layouts[max(layouts)].string_val[0])
    return {chart.title: list(chart.multiline.tag) for category in layout.category for chart in category.chart}


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))


def csv_curves(logger):
    curves = defaultdict(dict)
    with Path(logger.log_dir, "metrics.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            for tag, value in row.items():
                if value and tag != "step":
                    curves[tag][int(row["step"])] = float(value)
    return dict(curves)
