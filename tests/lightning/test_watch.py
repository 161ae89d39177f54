"""Live edits in one process."""

import contextlib
import copy
import os
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from gradsurgery import GradSurgery, RuleError, SurgeryWarning
from gradsurgery._session.watch import FileWatch
from tests.lightning.kit import ALLOWED, EVERY_KIND, WITH_STATE, Saves, Wide, quick_watch, revisions_in, save
from tests.support import by_hand
from tests.support.checks import assert_identical, assert_same, differ, one_rule
from tests.support.fits import Net, fit, weights

NONE = {"rules": {}}


def times(factor):
    return one_rule(kind="scale", input="head", factor=factor)


def watched(model, edits, *, start, allow_imports=ALLOWED, **options):
    callback = GradSurgery(save(start), watch=True, allow_imports=allow_imports)
    with quick_watch():
        return fit(model, callback, Saves(edits), **options)


def by_hand_with(factors, **options):
    class Edited(Net):
        def forward(self, x):
            return self.head(by_hand.scaled(self.act(self.encoder(x)), factors[self.global_step]))

    model = Edited()
    fit(model, **options)
    return weights(model)


def test_add_change_and_remove(capsys):
    model = Net()
    curves = watched(model, {1: times(2), 3: times(-1), 5: NONE}, start=NONE).logger.curves
    assert_same(weights(model), by_hand_with([1, 1, 2, 2, -1, -1, 1, 1]))
    assert curves["rules/r/factor"] == {2: 2, 3: 2, 4: -1, 5: -1}
    assert revisions_in() == [
        {"step": step, "config": config} for step, config in [(0, NONE), (2, times(2)), (4, times(-1)), (6, NONE)]
    ]
    assert [line for line in capsys.readouterr().out.splitlines() if "edit at" in line] == [
        "gradsurgery: edit at step 2: added 'r'",
        "gradsurgery: edit at step 4: changed 'r'",
        "gradsurgery: edit at step 6: removed 'r'",
    ]


def test_an_edit_waits_for_the_end_of_the_window():
    model = Net()
    watched(model, {3: times(5)}, start=times(2), accumulate_grad_batches=3)
    assert_same(weights(model), by_hand_with([2, 2, 5], accumulate_grad_batches=3))


def by_rename():
    os.replace(save(times(3), "draft.yaml"), "rules.yaml")


def in_place_with_the_same_size_and_time():
    before = os.stat("rules.yaml")
    save(times(3))
    os.utime("rules.yaml", ns=(before.st_atime_ns, before.st_mtime_ns))


def behind_the_link():
    os.replace(save(times(3), "draft.yaml"), "real.yaml")


def by_moving_the_link():
    os.symlink(save(times(3), "other.yaml"), "link")
    os.replace("link", "rules.yaml")


@pytest.mark.parametrize("edit", [by_rename, in_place_with_the_same_size_and_time, behind_the_link, by_moving_the_link])
def test_ways_to_save(edit):
    os.symlink("real.yaml", "rules.yaml")
    curves = watched(Net(), {3: edit}, start=times(2)).logger.curves
    assert list(curves["rules/r/factor"].values()) == [2] * 4 + [3] * 4


def test_a_file_is_read_only_after_half_a_second_of_rest():
    watch = FileWatch(save("old"), b"old")
    try:
        saved = time.monotonic()
        save("new")
        while (content := watch.take()) is None:
            assert time.monotonic() < saved + 30
            time.sleep(0.01)
        assert time.monotonic() - saved >= 0.5
        assert (content, watch.take()) == (b"new", None)
    finally:
        watch.close()


def test_without_watch_an_edit_changes_nothing():
    class Writes(pl.Callback):
        def on_train_batch_end(self, *_):
            save(times(3))
            time.sleep(0.02)

    with quick_watch():
        curves = fit(Net(), GradSurgery(save(times(2))), Writes()).logger.curves
    assert set(curves["rules/r/factor"].values()) == {2}
    with pytest.raises(RuleError, match="needs a file"):
        GradSurgery(times(2), watch=True)


def test_log_can_be_edited():
    logged = NONE | {"log": {"activations": "act", "every_n_steps": 2}}
    curves = watched(Net(), {1: logged, 5: NONE}, start=NONE).logger.curves
    assert list(curves["grad_norm/total"]) == [0, 1, 3, 5, 6, 7]
    whole = fit(Net(), GradSurgery(logged)).logger.curves["activation_grad_norm/act"]
    assert curves["activation_grad_norm/act"] == {step: whole[step] for step in (3, 5)}


def test_a_save_that_changes_no_rule_is_no_revision(capsys):
    same = "# a comment\nvars: {f: 2}\nrules:\n  r:\n    factor: ${vars.f}\n    kind: Scale\n    input: [head]\n"
    watched(Net(), {2: same}, start=times(2))
    assert len(revisions_in()) == 1
    assert "edit" not in capsys.readouterr().out


def test_unchanged_rules_keep_their_state_and_a_changed_one_starts_afresh():
    def run(edit):
        model = Wide()
        trainer = watched(model, edit and {3: edit}, start=WITH_STATE)
        return weights(model), trainer.callbacks[0].state_dict()["states"]["own"][0]["encoder"]["calls"]

    more, changed = copy.deepcopy(WITH_STATE), copy.deepcopy(WITH_STATE)
    more["rules"] = {"neutral": {"kind": "scale", "parameter": "left", "factor": 1}, **more["rules"]}
    changed["rules"]["own"]["until_step"] = 100
    assert_identical(run(more), run({}))
    assert run(changed)[1] == 4


def exits():
    Path("exits.py").write_text("raise SystemExit('no command line')")
    save(one_rule(kind="transform", parameter="head", with_="exits:f"))


def becomes_a_folder():
    os.remove("rules.yaml")
    os.mkdir("rules.yaml")


BAD = {
    "empty": ("", "the file is empty"),
    "missing": (lambda: os.remove("rules.yaml"), "no such file"),
    "a folder": (becomes_a_folder, "not a file"),
    "binary": (lambda: Path("rules.yaml").write_bytes(bytes(range(256))), "rules.yaml"),
    "half written": ("rules:\n", "'rules' holds nothing"),
    "without rules": ("log: {peaks: true}\n", "half written"),
    "broken YAML": ("rules: {r: {kind: scale\n", r"rules\.yaml:\d"),
    "a typo": (one_rule(kind="scale", input="head", factr=3), "Did you mean 'factor'"),
    "no such module": (one_rule(kind="scale", input="haed", factor=3), "'head'"),
    "one bad among good": ({"rules": times(9)["rules"] | {"s": {"kind": "freeze", "parameter": "x"}}}, "rule 's'"),
    "a slice too long": (one_rule(kind="freeze", parameter="head.bias", slice={"dim": 0, "indices": [9]}), "9"),
    "a bad log": (times(9) | {"log": {"activations": "x"}}, "log"),
    "an import not allowed": (one_rule(kind="transform", parameter="head", with_="os:getcwd"), "allow_imports"),
    "an import that exits": (exits, "no command line"),
    "a newer version": (times(9) | {"version": 2}, "version"),
}


@pytest.mark.parametrize(("edit", "reason"), BAD.values(), ids=BAD)
def test_a_bad_save_warns_once_and_changes_nothing(edit, reason, monkeypatch):
    def repair():
        if os.path.isdir("rules.yaml"):
            os.rmdir("rules.yaml")
        save(times(3))

    monkeypatch.setattr(sys, "path", [os.getcwd(), *sys.path])
    model = Net()
    with pytest.warns(SurgeryWarning, match=f"(?s)edit at step 2 was ignored.*{reason}") as caught:
        watched(model, {1: edit, 5: repair}, start=times(2), allow_imports=["exits"])
    assert sum(one.category is SurgeryWarning for one in caught) == 1
    assert_same(weights(model), by_hand_with([2] * 6 + [3] * 2))
    assert [one["step"] for one in revisions_in()] == [0, 6]


def test_a_file_that_stays_unreadable_is_reported_with_its_latest_cause():
    def next_reason():
        deadline = time.monotonic() + 30
        while (reason := watcher.take()) is None:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return reason

    with contextlib.closing(FileWatch("rules.yaml", b"")) as watcher:
        assert "no such file" in next_reason()
        os.mkdir("rules.yaml")
        assert "not a file" in next_reason()


def test_a_percentage_in_an_edit_of_an_endless_run_is_a_bad_save():
    class Stops(Net):
        def on_train_epoch_end(self):
            self.trainer.should_stop = True

    with pytest.warns(SurgeryWarning, match="(?s)was ignored.*length of the run is unknown"):
        trainer = watched(Stops(), {1: times({"from": 0, "to": 1, "over": "5%"})}, start=times(2), max_epochs=-1)
    assert set(trainer.logger.curves["rules/r/factor"].values()) == {2}


def test_a_new_rule_whose_window_has_passed_draws_a_warning():
    with pytest.warns(SurgeryWarning, match=r"edited at step 4\): it will never act"):
        watched(Net(), {3: one_rule(kind="freeze", parameter="head", until_step=2)}, start=NONE)


@pytest.mark.parametrize("whole", [True, False], ids=["torch.compile(model)", "model.act.compile()"])
def test_edits_reach_a_compiled_model(whole):
    class Nested(Net):
        def __init__(self):
            super().__init__()
            self.act = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Softsign())

        def training_step(self, batch, index):  # Dynamo cannot trace `self.log`.
            return torch.nn.functional.mse_loss(self(batch[0]), batch[1])

    def inner(factor):
        return one_rule(kind="scale", input="act.1", factor=factor)

    edits = {0: NONE | {"log": {"activations": "act.0"}}, 2: inner(2), 4: inner(-1), 6: NONE}
    torch.compiler.reset()
    model, eager = Nested(), Nested()
    if not whole:
        model.act.compile(backend="aot_eager")
    curves = watched(torch.compile(model, backend="aot_eager") if whole else model, edits, start=NONE).logger.curves
    expected = watched(eager, edits, start=NONE).logger.curves
    assert_same(weights(model), weights(eager))
    assert len(expected["activation_grad_norm/act.0"]) == 2
    assert_same(dict(curves), dict(expected), rtol=1e-5, atol=0)


# The history


def test_an_edited_run_and_its_replay_are_identical():
    more = copy.deepcopy(WITH_STATE)
    more["rules"]["ramp"]["factor"]["to"] = -1e-3
    more["log"] = {"activations": "gate"}
    model, again, unedited = Wide(), Wide(), Wide()
    options = {"max_epochs": 3, "accumulate_grad_batches": 2}
    first = watched(model, {6: more, 14: EVERY_KIND, 19: NONE}, start=WITH_STATE, **options)
    os.remove("rules.yaml")
    second = fit(again, GradSurgery.replay("gradsurgery/history.yaml", allow_imports=ALLOWED), **options)
    fit(unedited, GradSurgery(WITH_STATE, allow_imports=ALLOWED), **options)
    assert_identical(weights(again), weights(model))
    assert second.logger.curves == first.logger.curves
    assert differ(weights(unedited), weights(model))


def test_a_replay_refuses_at_its_start_a_revision_that_does_not_fit():
    watched(Wide(), {5: one_rule(kind="freeze", parameter="left")}, start=NONE)
    model = Net()
    with pytest.raises(RuleError, match=r"history\.yaml:\d+:\d+: rule 'r' \(from step 6\).*'left'"):
        fit(model, GradSurgery.replay("gradsurgery/history.yaml"))
    assert_identical(weights(model), weights(Net()))


def test_runs_that_share_a_folder_do_not_destroy_each_others_edits():
    def logger():
        return CSVLogger(".", name="", version="shared")

    path = Path("shared/gradsurgery/history.yaml")
    watched(Net(), {5: times(3)}, start=times(2), logger=logger())
    content = path.read_text()
    fit(Net(), GradSurgery.replay(path), logger=logger(), max_steps=2)
    assert path.read_text() == content
    for factor in (4, 5):
        fit(Net(), GradSurgery(times(factor)), logger=logger())
    assert revisions_in("shared") == [{"step": 0, "config": times(5)}]
    assert {one.name: one.read_text() for one in path.parent.iterdir() if one != path} == {"history.1.yaml": content}


def test_a_folder_that_cannot_be_written_costs_one_warning():
    Path("gradsurgery").write_text("a file is in the way")
    with pytest.warns(SurgeryWarning, match="history cannot be written") as caught:
        trainer = watched(Net(), {3: times(3)}, start=times(2))
    assert sum(one.category is SurgeryWarning for one in caught) == 1
    assert [one["step"] for one in trainer.callbacks[0].state_dict()["revisions"]] == [0, 4]
