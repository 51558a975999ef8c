"""Rows, and how they are dealt out."""

import sys

import pytest
import torch
from helpers import call, write_rows

import score
import train
from vlmkit import batches
from vlmkit.pairs import Pair


@pytest.mark.parametrize("images, world_size", [(1, 4), (3, 4), (2, 8), (6, 4)])
def test_no_rank_is_idle_when_a_step_has_few_images(images, world_size):
    pairs = [Pair(str(i), f"{i % images}.png", "Q", f"chosen {i}", f"not {i}") for i in range(24)]
    hands = batches.deal_rows(batches.group_into_rows(pairs), world_size)
    assert len({len(hand) for hand in hands}) == 1
    assert sorted(pair for hand in hands for row in hand for pair in row) == sorted(pairs)
    sizes = [sum(map(len, hand)) for hand in hands]
    assert max(sizes) <= 2 * min(sizes)


def test_many_pairs_on_one_photo_keep_to_the_cap_on_a_row(models, clip, pairs, tmp_path):
    text = " dog" * 60  # 240 characters, and 60 tokens
    rows = [
        {"image": "0.png", "prompt": "Q", "chosen": f"{i}a{text}", "rejected": f"{i}b{text}"}
        for i in range(70)
    ]
    flags = {"images": pairs.parent, "model": models("llava15")}
    widths = []

    def note(module, inputs, output):
        if type(module).__name__ == "LlavaModel":
            widths.append(output.last_hidden_state.shape[1])

    with torch.nn.modules.module.register_module_forward_hook(note):
        data = write_rows(tmp_path / "pairs.jsonl", rows)
        call(score.main, data=data, clip=clip, out=tmp_path / "scored.jsonl", **flags)
        call(train.main, data=tmp_path / "scored.jsonl", out=tmp_path / "run", batch_size=70)
    assert 3000 < max(widths) < batches.MAX_ROW_CHARACTERS / 4 + 300  # all in one would be 8,800


def is_imported(name):
    return name in sys.modules


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_workers_start_with_what_their_parent_has_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "only_in_the_parent", sys)
    assert list(batches.prefetch(is_imported, ["only_in_the_parent"], workers=1)) == [True]
