"""What a released version wrote still opens: its own scripts come out of git and write it, and today's take it up."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import ROOT, adapter, call, command_line, read_rows, relative_error
from test_eval import read, write_pope

import eval as evaluation
import score
import train

RELEASES = {"0.1.0": "0331e03", "0.2.0": "9fd3807"}
UNITS = {score: "score_pairs", train: "optimizer_step", evaluation: "answer_batch"}  # one call is a batch, or a step

# Each script runs twice: to its end, and until its third batch or step.
WRITER = """
import contextlib, importlib, json, sys

for name, unit, argv, finished, stopped in json.loads(sys.argv[1]):
    script = importlib.import_module(name)
    script.main([*argv, "--out", finished])
    work, calls = getattr(script, unit), iter(range(2))

    def stop_at_the_third(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return work(*args)

    setattr(script, unit, stop_at_the_third)
    with contextlib.suppress(KeyboardInterrupt):
        script.main([*argv, "--out", stopped])
"""


@pytest.fixture(scope="module", params=RELEASES)
def old(request, tmp_path_factory, models, pairs):
    folder = tmp_path_factory.mktemp("release")
    for name in "dadpo.py", "score.py", "train.py", "eval.py":
        command = ["git", "show", f"{RELEASES[request.param]}:{name}"]
        if not shutil.which("git") or (shown := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode:
            pytest.skip("needs a clone with its history")
        (folder / name).write_bytes(shown.stdout)
    pope = {"data": write_pope(folder / "pope"), "images": pairs.parent, "adapter": folder / "train-finished"}
    argv = {
        score: command_line(data=pairs, model=models("llava15"), clip="ViT-B-32-quickgelu", micro_batch_size=1),
        train: command_line(data=folder / "score-finished", batch_size=2, lr=1e-3, save_every=2),
        evaluation: command_line("pope", **pope, micro_batch_size=1, max_new_tokens=4),
    }
    finished, stopped = ({s: folder / f"{s.__name__}-{state}" for s in UNITS} for state in ("finished", "stopped"))
    jobs = [[s.__name__, unit, argv[s], str(finished[s]), str(stopped[s])] for s, unit in UNITS.items()]
    result = subprocess.run(
        [sys.executable, "-c", WRITER, json.dumps(jobs)], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return SimpleNamespace(argv=argv, finished=finished, stopped=stopped)


def units_of_work(monkeypatch, script, argv, out):
    """Run today's script, and count its batches or steps."""
    work, calls = getattr(script, UNITS[script]), []
    monkeypatch.setattr(script, UNITS[script], lambda *args: calls.append(1) or work(*args))
    call(script.main, *argv, out=out)
    return len(calls)


@pytest.mark.parametrize("script", UNITS, ids=["score", "train", "eval"])
def test_finished_work_is_recognised_and_not_done_again(old, script, monkeypatch):
    assert units_of_work(monkeypatch, script, old.argv[script], old.finished[script]) == 0


def test_stopped_scoring_resumes(old, monkeypatch):
    assert units_of_work(monkeypatch, score, old.argv[score], old.stopped[score]) == 3  # of five images
    for ours, theirs in zip(read_rows(old.stopped[score]), read_rows(old.finished[score]), strict=True):
        assert ours == {key: pytest.approx(x, abs=1e-4) if type(x) is float else x for key, x in theirs.items()}


def test_a_checkpoint_resumes_with_the_stored_reference(old, monkeypatch):
    assert units_of_work(monkeypatch, train, old.argv[train], old.stopped[train]) == 2  # of four steps
    assert relative_error(adapter(old.stopped[train]), adapter(old.finished[train])) < 1e-4
    assert [entry["live_reference"] for entry in read_rows(old.stopped[train] / "log.jsonl")] == [0, 0, 0, 0]


def test_stopped_answering_resumes_with_the_old_adapter(old, monkeypatch):
    ours, theirs = old.stopped[evaluation], old.finished[evaluation]
    assert units_of_work(monkeypatch, evaluation, old.argv[evaluation], ours) == 1  # of three images
    assert read_rows(ours / "answers.jsonl") == read_rows(theirs / "answers.jsonl")
    assert read(ours / "metrics.json") == read(theirs / "metrics.json")
