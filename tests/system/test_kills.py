"""SIGKILL at seeded moments, then the same command: nothing is lost, and little is done twice."""

import shutil
import signal

import pytest
from kills import (
    FINAL,
    SAVE_EVERY,
    SCRIPTS,
    assert_finishes_alike,
    draw,
    make_commands,
    results,
    run,
)
from training import fit


@pytest.fixture(scope="module")
def commands(pairs, scored, models, clip, tmp_path_factory):
    return make_commands(pairs, scored, models, clip, tmp_path_factory.mktemp("pope"))


@pytest.mark.parametrize("script", SCRIPTS)
def test_one_process(script, commands, tmp_path):
    flags = commands[script]
    plain = run(script, tmp_path / "plain", flags, moment="list")
    whole = results(script, tmp_path / "plain")
    moments = draw(plain[0].moments, "write", 5) + draw(plain[0].moments, "change", 6)
    moments += draw(plain[0].moments, "line", 16 - len(moments))
    for moment in moments:
        print(moment)
        stopped = run(script, out := tmp_path / "killed", flags, moment=moment)
        assert stopped[0].code == -signal.SIGKILL, stopped[0].output
        assert_finishes_alike(script, out, flags, stopped, plain, whole)
        shutil.rmtree(out)


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_moment_of_the_clean_up_after_the_result(script, commands, tmp_path):
    flags = commands[script]
    plain = run(script, tmp_path / "plain", flags, moment="list")
    whole = results(script, tmp_path / "plain")
    changes = [moment for moment in plain[0].moments if moment[0] == "change"]
    for moment in reversed(changes):
        print(moment)
        stopped = run(script, out := tmp_path / "killed", flags, moment=moment)
        assert stopped[0].code == -signal.SIGKILL, stopped[0].output
        if not (out / FINAL[script]).exists():
            break
        assert_finishes_alike(script, out, flags, stopped, plain, whole)
        shutil.rmtree(out)
    assert moment != changes[-1], "no kill came after the result"


@pytest.mark.parametrize("script", SCRIPTS)
def test_one_rank_of_two_or_both(script, commands, tmp_path):
    flags = commands[script]
    plain = run(script, tmp_path / "plain", flags, 2, "list")
    whole = results(script, tmp_path / "plain")
    for victim in 0, 1:
        for everyone, moment in zip(
            [False, True], draw(plain[victim].moments, "line", 2), strict=True
        ):
            print(victim, everyone, moment)
            stopped = run(script, out := tmp_path / "killed", flags, 2, moment, victim, everyone)
            assert stopped[victim].code == -signal.SIGKILL, stopped[victim].output
            assert_finishes_alike(script, out, flags, stopped, plain, whole)
            shutil.rmtree(out)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_killed_overwrite_resumes_and_keeps_nothing_of_the_old_run(script, commands, tmp_path):
    flags = commands[script] | {"overwrite": True}
    other = {"score": {"max_length": 400}, "train": {"lr": 1e-2}, "eval": {"max_new_tokens": 1}}[
        script
    ]
    assert run(script, tmp_path / "old", flags | other)[0].code == 0
    plain = run(script, shutil.copytree(tmp_path / "old", tmp_path / "plain"), flags, moment="list")
    old, whole = results(script, tmp_path / "old"), results(script, tmp_path / "plain")
    assert old != whole
    changes = [moment for moment in plain[0].moments if moment[0] == "change"]
    *_, last_batch = (moment for moment in plain[0].moments if moment[0] == "batch")
    for moment in changes[2], last_batch:  # as the old run goes, and when the new is all but done
        out = shutil.copytree(tmp_path / "old", tmp_path / "killed")
        stopped = run(script, out, flags, moment=moment)
        assert stopped[0].code == -signal.SIGKILL, stopped[0].output
        again = run(script, out, flags)
        assert results(script, out) == whole
        assert stopped[0].units + again[0].units <= plain[0].units + (
            SAVE_EVERY if script == "train" else 1
        )
        shutil.rmtree(out)


def test_training_with_every_optional_flag(commands, scored, tmp_path):
    fit(scored, tmp_path / "first-round")
    flags = commands["train"] | {"adapter": tmp_path / "first-round", "anchor": 1, "max_steps": 7}
    flags |= {"hold_out": 0.4, "eval_every": 3, "keep_checkpoints": True, "tensorboard": True}
    flags |= {"group_by_image": True, "feature_cache": tmp_path / "features"}
    del flags["epochs"]
    run("train", tmp_path / "fills-the-cache", flags)
    plain = run("train", tmp_path / "plain", flags, moment="list")
    whole = results("train", tmp_path / "plain")
    assert {"checkpoint-2/adapter_model.safetensors", "held-out-7.json"} <= whole.keys()
    for moment in draw(plain[0].moments, "change", 4) + [("batch", 4), ("batch", 7)]:
        stopped = run("train", out := tmp_path / "killed", flags, moment=moment)
        assert stopped[0].code == -signal.SIGKILL, stopped[0].output
        assert_finishes_alike("train", out, flags, stopped, plain, whole)
        shutil.rmtree(out)


@pytest.mark.parametrize("script", ["score", "eval"])
def test_the_workers_of_a_killed_job_end_and_leave_no_lock(script, commands, tmp_path):
    run(script, tmp_path, commands[script] | {"workers": 1}, moment=("batch", 2))
    (again,) = run(script, tmp_path, commands[script])
    assert again.code == 0 and (tmp_path / FINAL[script]).exists(), again.output
