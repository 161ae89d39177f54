"""What `watch=True` costs a run whose step takes 50 ms, on one process and on two over gloo.

One real fit alternates between blocks of steps with the watcher and without it, in an order that flips each round,
so that drift hits both alike. A watched block has all that the setting adds: the thread that polls the file, the
check before each step and, on two processes, the message that tells the other rank. A step is a fixed number of
matrix products, calibrated to 50 ms on one thread. Each row is the median ratio of the blocks within a round.

On a machine whose steps vary by more than 1%, that ratio cannot decide the target. So the cost is also added up from
its parts: what watching adds to a step without any products, as a share of 50 ms, plus the share of a core that
the polling thread takes.

The last row times the recording of an edit, with its history on the disk, after 2,000 earlier edits and after 10.
"""

import contextlib
import io
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import lightning.pytorch as pl
import torch

from benchmarks.harness import Row, paired, ratio
from gradsurgery import GradSurgery
from gradsurgery._session.watch import FileWatch
from tests.support.loopback import LoopbackDDP
from tests.support.revisions import Editor

STEP_SECONDS, BLOCK, WIDTH = 0.05, 8, 256
RULES = "rules:\n  damp:\n    kind: scale\n    parameter: layer\n    factor: 0.5\n"


class Busy(pl.LightningModule):
    def __init__(self, products: int) -> None:
        super().__init__()
        self.layer, self.products = torch.nn.Linear(WIDTH, WIDTH), products

    def setup(self, stage: str) -> None:
        torch.set_num_threads(1)

    def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
        for _ in range(self.products):
            batch @ batch
        return self.layer(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Alternates(pl.Callback):
    """Swaps the fit's source of edits between blocks. The first step of a block is not timed."""

    def __init__(self, surgery: GradSurgery, result: Path) -> None:
        self.surgery, self.result = surgery, result
        self.times: dict[str, list[float]] = {"watched": [], "plain": []}

    def on_train_batch_end(self, trainer: pl.Trainer, *_: object) -> None:
        block, position = divmod(trainer.global_step - 1, BLOCK + 1)
        if position == 0:
            session, self.watches = self.surgery._fit.session, block % 4 in (0, 3)
            session.source.close()
            session.source = self.surgery._rule_source(trainer, watch=self.watches)
            session.source.at_start(trainer.global_step, session.plan.spec, session.engine)
            trainer.strategy.barrier()
            self.start = time.perf_counter()
        elif position == BLOCK and block >= 2:  # One round warms up.
            self.times["watched" if self.watches else "plain"].append((time.perf_counter() - self.start) / BLOCK)

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.is_global_zero:
            self.result.write_text(json.dumps(self.times))


class Quiet(pl.Callback):
    """Keeps the plan out of the table, also in a spawned process."""

    def setup(self, *_: object, **__: object) -> None:
        self.redirect = contextlib.redirect_stdout(io.StringIO())
        self.redirect.__enter__()

    def teardown(self, *_: object, **__: object) -> None:
        self.redirect.__exit__(None, None, None)


def products_in_a_step() -> int:
    x, times = torch.randn(WIDTH, WIDTH), []
    for _ in range(200):
        start = time.perf_counter()
        x @ x
        times.append(time.perf_counter() - start)
    return max(round(STEP_SECONDS / sorted(times)[100]) - 4, 1)  # The layer and the loop are worth about four.


def step_times(processes: int, products: int, rounds: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        rules, result = Path(folder, "rules.yaml"), Path(folder, "times.json")
        rules.write_text(RULES)
        surgery = GradSurgery(rules, watch=True)
        steps = 2 * (rounds + 1) * (BLOCK + 1)
        pl.Trainer(
            accelerator="cpu",
            devices=processes,
            strategy=LoopbackDDP("spawn", folder) if processes > 1 else "auto",
            callbacks=[Quiet(), surgery, Alternates(surgery, result)],
            max_steps=steps,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Busy(products), torch.utils.data.DataLoader([torch.randn(WIDTH, WIDTH)] * steps, batch_size=None))
        return json.loads(result.read_text())


def share_of_polling(seconds: float = 3) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rules.yaml").write_text(RULES)
        watch, start = FileWatch(f"{folder}/rules.yaml", None), time.process_time()
        time.sleep(seconds)
        watch.close()
        return (time.process_time() - start) / seconds


def late_edit_over_early(rounds: int) -> Row:
    with tempfile.TemporaryDirectory() as early, tempfile.TemporaryDirectory() as late:
        times = paired({"early": Editor(early, 10).edit, "late": Editor(late, 2000).edit}, rounds)
    return ratio("an edit after 2,000 others, over one after 10", times["late"], times["early"], at_most=1.2)


def run(rounds: int = 24) -> Iterator[Row]:
    torch.set_num_threads(1)
    products, polling = products_in_a_step(), share_of_polling()
    for processes, where in [(1, "one process"), (2, "two processes")]:
        times = step_times(processes, products, rounds)
        yield Row.of(f"a step without watching, {where}", [1000 * one for one in times["plain"]], unit=" ms", digits=1)
        yield ratio(f"with `watch=True`, {where}", times["watched"], times["plain"], at_most=1.01, digits=4)
        empty = step_times(processes, 0, 4 * rounds)
        pairs = zip(empty["watched"], empty["plain"], strict=True)
        shares = [100 * ((watched - plain) / STEP_SECONDS + polling) for watched, plain in pairs]
        yield Row.of(f"the same from its parts, {where}", shares, unit="%", at_most=1)
    yield late_edit_over_early(2 * rounds)
