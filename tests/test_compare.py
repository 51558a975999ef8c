"""extras.compare against intervals that are known in closed form."""

import math
import re

import pytest
import test_benchmarks
from helpers import call, write_rows
from test_eval import evaluate, read, write_pope

from extras import compare
from score import InputError

IMAGES, EACH = 400, 5


@pytest.fixture
def run(tmp_path):
    """run(name, right) scores POPE answers that are right about the images in `right`, and wrong about the others."""
    rows = [
        {"question_id": i, "image": f"{i // EACH}.jpg", "text": "A dog?", "label": "yes"} for i in range(IMAGES * EACH)
    ]
    data = write_rows(tmp_path / "coco_pope_adversarial.json", rows)

    def scored(name, right, first=0):
        answers = [{"question_id": i, "text": "Yes" if i // EACH in right else "No"} for i in range(first, len(rows))]
        evaluate("pope", tmp_path / name, data=data, answers=write_rows(tmp_path / "given.jsonl", answers), subset=True)
        return tmp_path / name

    return scored


def half_width(interval):
    return (interval["high"] - interval["low"]) / 2


def test_intervals_resample_images_and_pair_the_runs(run, tmp_path, capsys):
    folders = run("base", range(200)), run("better", range(216)), run("other", range(200, 400))
    capsys.readouterr()
    call(compare.main, *folders, out=tmp_path / "compared.json")
    result = read(tmp_path / "compared.json")
    base, better, _ = result["runs"].values()
    assert better["f1"]["value"] == pytest.approx(read(folders[1] / "metrics.json")["f1"])
    # Resampling questions would give an interval narrower by the root of five.
    assert half_width(base["yes_ratio"]) == pytest.approx(196 * math.sqrt(0.25 / IMAGES), rel=0.1)
    gain, swap, _ = (difference["yes_ratio"] for difference in result["differences"].values())
    assert (gain["value"], half_width(gain)) == (4, pytest.approx(196 * math.sqrt(0.04 * 0.96 / IMAGES), rel=0.1))
    assert gain["low"] > 0 and better["yes_ratio"]["low"] < base["yes_ratio"]["high"]  # only pairing shows this gain
    assert (swap["value"], half_width(swap)) == (0, pytest.approx(196 * math.sqrt(1 / IMAGES), rel=0.1))
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("yes_ratio")]
    assert (line.count("["), line.count("*")) == (6, 1)


def test_equal_answers_differ_by_nothing(run):
    (difference,) = compare.compare([run("a", range(99)), run("b", range(99))], resamples=50)["differences"].values()
    assert {value for interval in difference.values() for value in interval.values()} == {0}


@pytest.mark.parametrize("name", test_benchmarks.DOWNLOADS)
def test_every_benchmark_survives_resamples_that_lack_a_group(name, pairs, tmp_path):
    rows, _ = test_benchmarks.DOWNLOADS[name][0](tmp_path / "data", pairs)
    answers = write_rows(tmp_path / "given.jsonl", rows)
    metrics = test_benchmarks.evaluate(name, tmp_path / "out", data=tmp_path / "data", answers=answers)
    (intervals,) = compare.compare([tmp_path / "out"], resamples=50)["runs"].values()
    del metrics["questions"], metrics["subset"]
    assert {key: interval["value"] for key, interval in intervals.items()} == pytest.approx(compare.flatten(metrics))
    assert all(interval["low"] <= interval["high"] for interval in intervals.values())


def test_one_image_gives_no_interval(run):
    last = (IMAGES - 1) * EACH
    with pytest.raises(InputError, match="has one image"):
        compare.compare([run("wrong", [], first=last), run("right", [IMAGES - 1], first=last)])


def test_runs_that_answered_under_other_settings_get_a_note(models, pairs, tmp_path, capsys):
    flags = {"data": write_pope(tmp_path / "pope"), "images": pairs.parent, "model": models("smolvlm")}
    for tiles in 1, 4:
        evaluate("pope", tmp_path / str(tiles), max_tiles=tiles, max_new_tokens=1, **flags)
    call(compare.main, tmp_path / "1", tmp_path / "4", resamples=10)
    assert re.findall("differ in their (.*), which", capsys.readouterr().out) == ["max_tiles (1, 4)"]


def test_other_questions_and_other_benchmarks_are_refused(run, pairs, tmp_path):
    whole = run("whole", range(200))
    with pytest.raises(InputError, match="differ in their questions on 1 images, such as 0.jpg"):
        compare.compare([whole, run("part", range(200), first=1)])
    answers = write_rows(tmp_path / "given.jsonl", test_benchmarks.write_gqa(tmp_path / "data", pairs)[0])
    test_benchmarks.evaluate("gqa", tmp_path / "gqa", data=tmp_path / "data", answers=answers)
    with pytest.raises(InputError, match="whole is pope, and .*gqa is gqa"):
        compare.compare([whole, tmp_path / "gqa"])
    with pytest.raises(InputError, match="no finished evaluation folder"):
        compare.compare([whole, tmp_path])
