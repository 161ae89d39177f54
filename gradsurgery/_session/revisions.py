"""Records each revision of a fit's rules: in memory, on the screen, in the loggers and in `history.yaml`."""

import os
from typing import Any

from lightning.pytorch import Trainer

from gradsurgery._attach.context import Context
from gradsurgery._dashboard.dashboard import Dashboard
from gradsurgery._lightning.host import has_loggers
from gradsurgery._plan.describe import describe
from gradsurgery._plan.plan import Plan
from gradsurgery._session.sources import Fixed
from gradsurgery._spec.history import keep_other_history, write_history
from gradsurgery._spec.record import difference, recorded


class RevisionLog:
    def __init__(self, trainer: Trainer, context: Context, editor: Fixed, earlier: list[dict[str, Any]]) -> None:
        self.revisions = earlier  # Replaced and never changed, so a RunState can share it.
        self._context = context
        self._speaks = context.setting.ranks.rank == 0
        self._path = _history_path(trainer, editor)
        self._has_written = False
        self.dashboard = Dashboard(trainer.loggers) if self._speaks and has_loggers(trainer) else None

    def changes_in(self, plan: Plan) -> str:
        return difference(self.revisions[-1]["config"], recorded(plan.spec)) if self.revisions else ""

    def record(self, step: int, plan: Plan, *, above: str = "", below: str = "") -> None:
        config, changes = recorded(plan.spec), self.changes_in(plan)
        if changes or not self.revisions:
            # A revision that never saw a whole step is no part of the run.
            self.revisions = [*(one for one in self.revisions if one["step"] < step), {"step": step, "config": config}]
        if not self._speaks:
            return
        print("\n".join(filter(None, [above, describe(plan), below])), flush=True)
        if self.dashboard is not None:
            self.dashboard.on_rules(step, plan, config, is_edit=bool(changes))
        if self._path is not None:
            self._write(self._path)

    def change_length(self, step: int, before: int | None) -> None:
        """From `step` on, 100% is another count of steps. A replay needs the one that held until then."""
        earlier = [one for one in self.revisions if one["step"] < step]
        if before is not None and any("%" in repr(one["config"]) for one in earlier):
            noted = [one | {"total_steps": one.get("total_steps", before)} for one in earlier]
            self.revisions = [*noted, {"step": step, "config": self.revisions[-1]["config"]}]

    def close(self) -> None:
        """The last writes, while the loggers are still open."""
        dashboard, self.dashboard = self.dashboard, None
        if dashboard is not None:
            dashboard.close()

    def _write(self, path: str) -> None:
        try:
            if not self._has_written:
                keep_other_history(path, self.revisions)
            write_history(path, self.revisions)
            self._has_written = True
        except Exception as error:  # A remote file system has errors of its own.
            message = f"the history cannot be written ({error}). The run goes on, and its checkpoints hold it too."
            self._context.warn("history", f"{path}: {message}")


def _history_path(trainer: Trainer, editor: Fixed) -> str | None:
    folder = trainer.log_dir  # A collective, so every rank asks.
    if editor.is_live and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        folder = folder or trainer.default_root_dir  # Edits are recorded even where nothing else is.
    elif folder is None or not has_loggers(trainer):
        return None
    path = os.path.join(folder, "gradsurgery", "history.yaml")
    return None if editor.replays(path) else path
