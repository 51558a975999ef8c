"""A command owns only what it wrote, and two jobs cannot write to one --out."""

import json
import shutil

import pytest
from helpers import call, read_json, read_rows
from training import before_step, fit, stopping_at_step

import score
from vlmkit import adapters, identity, outputs
from vlmkit.errors import InputError
from vlmkit.outputs import Output, Plan


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")
    return names


def are_untouched(folder, names):
    return all((folder / name).read_text() == "{}" for name in names)


@pytest.mark.parametrize(
    "stored_lr, overwrote, overwrite, finished, expected",
    [
        (1, False, False, False, Plan.RESUME),
        (1, False, False, True, Plan.FINISHED),
        (1, False, True, False, Plan.REPLACE),
        (1, True, True, False, Plan.RESUME),
        (1, True, True, True, Plan.REPLACE),
        (2, True, True, False, Plan.REPLACE),
        (2, False, False, False, "lr was 2, is 1"),
        (2, True, False, True, "lr was 2, is 1"),
    ],
)
def test_the_decision(stored_lr, overwrote, overwrite, finished, expected, tmp_path):
    output = Output(tmp_path, "train", {"lr": 1}, {}, overwrite, "last")
    stored = {"written_by": "train", "lr": stored_lr, "overwrite": overwrote}
    stored["versions"] = {"scripts": identity.code_hash()}
    assert outputs.plan_output({}, output, finished=False) is Plan.START
    if isinstance(expected, Plan):
        assert outputs.plan_output(stored, output, finished) is expected
    else:
        with pytest.raises(InputError, match=expected):
            outputs.plan_output(stored, output, finished)
    with pytest.raises(InputError, match="holds the results of eval"):
        outputs.plan_output(stored | {"written_by": "eval"}, output, finished)


def test_overwrite_keeps_the_users_files_whatever_their_names(scored, tmp_path):
    with stopping_at_step(5):
        fit(scored, tmp_path, save_every=2)
    shutil.copytree(tmp_path / "checkpoint-4", tmp_path / "checkpoint-200")
    theirs = plant(
        tmp_path,
        "checkpoint-best-200/a",
        "adapter_backup/a",
        "model_best.safetensors",
        "config.json",
        "checkpoint-4/notes.txt",
        "held-out-99.json",
        "unfinished-paper.tex",
        "log.jsonl.tmp",
    )
    assert len(fit(scored, tmp_path, save_every=2, epochs=3, overwrite=True)) == 9
    assert are_untouched(tmp_path, theirs)
    assert (tmp_path / "checkpoint-200" / adapters.WEIGHTS).exists()
    assert [path.name for path in (tmp_path / "checkpoint-4").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("overwrite", [{}, {"overwrite": True}], ids=str)
def test_a_folder_that_was_never_a_run_keeps_its_files(overwrite, scored, tmp_path):
    theirs = plant(tmp_path, "config.json", "adapter_utils.py")
    fit(scored, tmp_path, **overwrite)
    assert are_untouched(tmp_path, theirs)


@pytest.mark.parametrize(
    "name",
    [
        "settings.json",
        "log.jsonl",
        adapters.WEIGHTS,
        adapters.CONFIG,
        "tokenizer.json",
        "checkpoint-2/settings.json",
    ],
)
def test_a_users_file_under_one_of_our_names_is_never_replaced(name, scored, tmp_path):
    plant(tmp_path, name)
    with pytest.raises(InputError, match=f"{name} is in the way"):
        fit(scored, tmp_path, save_every=2, overwrite=True)
    assert are_untouched(tmp_path, [name])
    (tmp_path / name).unlink()
    assert len(fit(scored, tmp_path, save_every=2)) == 6


def test_a_list_of_files_does_not_lead_out_of_its_folder(scored, tmp_path):
    fit(scored, tmp_path / "run")
    theirs = plant(tmp_path, "beside.txt", "linked/file.txt")
    (tmp_path / "run/link").symlink_to(tmp_path / "linked")
    names = read_json(tmp_path / "run" / outputs.OWNED)["files"]
    names += ["../beside.txt", str(tmp_path / "beside.txt"), "link/file.txt"]
    (tmp_path / "run" / outputs.OWNED).write_text(json.dumps({"files": names}))
    fit(scored, tmp_path / "run", overwrite=True)
    assert are_untouched(tmp_path, theirs)


def test_a_run_does_not_overwrite_the_adapter_that_it_starts_from(scored, tmp_path):
    fit(scored, tmp_path, save_every=2, keep_checkpoints=True)
    for start in tmp_path, tmp_path / "checkpoint-2":
        with pytest.raises(InputError, match="which the run starts from"):
            fit(scored, tmp_path, adapter=start, overwrite=True)


def test_scoring_keeps_the_users_files_beside_its_own(pairs, models, clip, tmp_path):
    flags = {"data": pairs, "model": models("llava15"), "clip": clip, "out": tmp_path / "s.jsonl"}
    theirs = plant(tmp_path, "s.jsonl.tmp", "s.jsonl.unfinished/journal-mine.jsonl")
    call(score.main, overwrite=True, **flags)
    theirs += plant(tmp_path, "s.jsonl.bad-rows.txt")
    with pytest.raises(InputError, match="bad-rows.txt is in the way"):
        call(score.main, overwrite=True, **flags)
    assert are_untouched(tmp_path, theirs) and len(read_rows(flags["out"])) == 7


@pytest.mark.parametrize("overwrite", [{}, {"overwrite": True, "lora_rank": 2}], ids=str)
def test_a_second_job_on_one_out_is_refused(overwrite, scored, tmp_path):
    refused = []

    def second_job():
        with pytest.raises(InputError, match="another job is writing") as error:
            fit(scored, tmp_path, **overwrite)
        refused.append(error)

    with before_step(2, second_job):
        assert len(fit(scored, tmp_path)) == 6
    assert refused and read_json(tmp_path / adapters.CONFIG)["r"] == 4
    assert not (tmp_path / outputs.LOCK).exists()


def test_a_second_job_on_one_file_is_refused(pairs, tmp_path):
    out = tmp_path / "out.jsonl"
    with outputs.begin_work(out, "score", False), pytest.raises(InputError, match="another job"):
        call(score.main, data=pairs, out=out)
    with outputs.begin_file(out, [], False), pytest.raises(InputError, match="another job"):
        call(score.main, data=pairs, out=out)
    assert not list(tmp_path.iterdir())


def test_results_that_lost_their_settings_are_not_cleared(scored, tmp_path):
    fit(scored, tmp_path)
    (tmp_path / "settings.json").unlink()
    with pytest.raises(InputError, match="has lost its settings.json"):
        fit(scored, tmp_path, epochs=1)
    assert len(read_rows(tmp_path / "log.jsonl")) == 6


def test_overwrite_does_not_let_scoring_replace_a_pair_file(pairs, tmp_path):
    out = shutil.copy(pairs, tmp_path)
    with pytest.raises(InputError, match="pairs.jsonl is in the way"):
        call(score.main, data=pairs, out=out, overwrite=True)


def test_a_resume_without_the_flag_keeps_the_kept_checkpoints(scored, tmp_path):
    with stopping_at_step(4):
        fit(scored, tmp_path, save_every=1, keep_checkpoints=True)
    fit(scored, tmp_path, save_every=1)
    assert len(list(tmp_path.glob(f"checkpoint-*/{adapters.WEIGHTS}"))) == 5


def test_checkpoints_that_only_a_resume_kept_survive_a_rerun_without_the_flag(scored, tmp_path):
    with stopping_at_step(2):
        fit(scored, tmp_path, save_every=1)
    fit(scored, tmp_path, save_every=1, keep_checkpoints=True)
    fit(scored, tmp_path, save_every=1)
    assert len(list(tmp_path.glob(f"checkpoint-*/{adapters.WEIGHTS}"))) == 5


def test_a_further_round_saves_again_a_checkpoint_that_lacks_its_adapter(scored, tmp_path):
    fit(scored, tmp_path / "first")
    flags = {"adapter": tmp_path / "first", "save_every": 2, "keep_checkpoints": True}
    with stopping_at_step(3):
        fit(scored, tmp_path / "second", **flags)
    last_file = tmp_path / "second/checkpoint-2" / adapters.WEIGHTS
    content = last_file.read_bytes()
    last_file.unlink()  # as if killed just before it was moved there
    fit(scored, tmp_path / "second", **flags)
    assert last_file.read_bytes() == content
