"""extras.experiment: its pairs, its cache of image features, its intervals, and the whole of it on a tiny model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import call, load, read_pairs, read_rows, shared_logprobs, write_rows
from PIL import Image

import dadpo
import eval as evaluation
from extras.experiment import __main__ as experiment
from extras.experiment import cached, data, report
from score import InputError

OBJECTS = ["dog", "cat", "person", "car", "apple"]


@pytest.fixture
def photos(tmp_path):
    """24 photos with two objects each, and their names."""
    (tmp_path / "synonyms.txt").write_text("dog, puppy\ncat\nperson, man\ncar\napple\n")
    rng = np.random.default_rng(0)
    for i in range(24):
        Image.fromarray(rng.integers(0, 256, (6, 6, 3), dtype=np.uint8)).resize((40, 30)).save(tmp_path / f"{i}.png")
    rows = [{"image": f"{i}.png", "objects": [OBJECTS[i % 5], OBJECTS[(i + 1) % 5]]} for i in range(24)]
    return write_rows(tmp_path / "objects.jsonl", rows)


def test_a_pair_differs_in_one_sentence_and_saying_less_never_wins(photos):
    def ranked(*texts, bonus=0):
        return data.description_pairs(list(texts), ["dog", "person"], evaluation.chair_rules(photos.parent), bonus)

    assert ranked("A room.", "A dog and a cat.") == []
    assert ranked("A dog and a cat.", "A puppy. It lies next to the") == [("A puppy.", "A dog and a cat.")]
    texts = "A room.\nIt has a cat. And a car.", "A hall. It has a door.", "Indoors. A man walks a dog."
    assert ranked(*texts) == [("A room. It has a door.", "A room.\nIt has a cat.")]
    assert ranked(*texts, bonus=1) == [("A room. A man walks a dog.", "A room.\nIt has a cat.")]


def test_the_split_and_the_questions(photos):
    parts = data.split(data.read_photos(photos, photos.parent))
    assert {name: len(part) for name, part in parts.items()} == {"test": 8, "validation": 4, "train": 12}
    assert len({photo.source for part in parts.values() for photo in part}) == 24
    others = [data.Photo(0, Path(), objects) for objects in (["dog", "apple"], ["car", "cat"], ["car", "cat"])]
    asked = data.yes_no_questions(data.Photo(1, Path(), ["dog"]), others, 3)
    assert asked == [("Is there a dog in the image?", True), ("Is there an apple in the image?", False)]


def test_captions_count_and_bad_photos_are_named(photos):
    rows = read_rows(photos)
    rows[0]["captions"], rows[1]["complete"] = ["A man waves."], False
    read = data.read_photos(write_rows(photos, rows), photos.parent)
    assert len(read) == 23 and read[0].objects == ["cat", "dog", "person"]
    shutil.copy(photos.with_name("2.png"), photos.with_name("3.png"))
    rows[4]["objects"], rows[5]["image"] = ["unicorn"], "gone.png"
    with pytest.raises(InputError, match="(?s)line 4: the same photo.*line 5.*unicorn.*line 6: missing image"):
        data.read_photos(write_rows(photos, rows), photos.parent)


@pytest.mark.parametrize("family", ["smolvlm", "llava15"])
def test_cached_features_give_the_same_log_probs(family, models, pairs, tmp_path):
    model, encoder = load(models(family), max_tiles=1)
    plain, passes = shared_logprobs(model, encoder, read_pairs(pairs)), []
    cached.cache_features(model, tmp_path)
    model.get_encoder("image").register_forward_hook(lambda *_: passes.append(1))
    for _ in range(2):
        assert torch.allclose(shared_logprobs(model, encoder, read_pairs(pairs)), plain, atol=1e-4)
    assert len(passes) == 5


def test_the_experiment_on_a_tiny_model(photos, models, clip, tmp_path, monkeypatch, capsys):
    # A process for each of its two dozen scripts would spend minutes on imports, so only the first gets one.
    run, commands = experiment.subprocess.run, []

    def run_here(command, **options):
        commands.append(command)
        if len(commands) == 1:
            return run(command, **options)
        return cached.main(*map(str, command[3:])) or experiment.subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(experiment.subprocess, "run", run_here)
    monkeypatch.setattr(report, "RESAMPLES", 50)
    flags = {"photos": photos, "chair": tmp_path, "out": tmp_path / "out", "model": models("smolvlm"), "clip": clip}
    flags |= {"dtype": "float32", "tokens": 4, "samples": 2, "hold_out": 0.34, "batch_size": 8, "jobs": 1}
    words = "--seeds", 1, 2, "--lrs", 1e-3, 1e-4

    call(experiment.main, *words, validation_only=True, **flags)
    assert not any(str(tmp_path / "out/test") in map(str, command) for command in commands)
    call(experiment.main, *words, **flags)
    (folder,) = (tmp_path / "out").glob("pairs-*/result-*")
    result = json.loads((folder / "result.json").read_text())
    assert list(result["arms"]) == ["Base", *experiment.ARMS] and (folder / "rewards.png").exists()
    assert (folder / "tables.md").read_text() in capsys.readouterr().out

    areas, f1 = [], []
    for seed in 1, 2:  # the table against what the scripts themselves wrote
        arm = folder.parent / f"da-dpo-0.2-lr-{result['lr']:g}-epochs-{result['epochs']}-seed-{seed}"
        entries = report.read_held_out(arm)
        means = torch.tensor([[0.0] * 4] + [entry["fused"]["margin"] for entry in entries]) / 0.2
        areas.append(dadpo.area_under_gap(means, torch.tensor([0] + [entry["step"] for entry in entries])).item())
        f1.append(json.loads((arm / "test-pope/metrics.json").read_text())["f1"])
    ours = result["arms"]["DA-DPO 0.2"]
    assert ours["Area under the gap: margin, fused"]["seeds"] == pytest.approx(areas, rel=1e-3, abs=1e-4)
    assert ours["Area under the gap: margin, fused"]["value"] == pytest.approx(np.mean(areas), rel=1e-3, abs=1e-4)
    assert ours["POPE-style F1"]["seeds"] == pytest.approx(f1)
    same = report.summarize(tmp_path / "out/base", {"A": [arm], "B": [arm]})["differences"]["B - A"]
    assert all(gap["value"] == gap["low"] == gap["high"] == 0 for gap in same.values())  # so the resamples are paired

    done = len(commands)
    call(experiment.main, *words, **flags)
    assert len(commands) == done
    with pytest.raises(InputError, match="tokens was 4, is 5"):
        call(experiment.main, *words, **flags | {"tokens": 5})
