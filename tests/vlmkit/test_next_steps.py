"""The suggested commands. tests/extras/test_photos.py runs them."""

import shlex
from pathlib import Path

import pytest

import train
from vlmkit import next_steps
from vlmkit.models import ModelChoice


@pytest.mark.parametrize(
    "pairs, adapter, lr, anchor",
    [
        ([{}] * 180_000, None, 2e-6, 0),
        ([{}] * 500, None, 2e-5, 1),
        ([{"doubted": ["cat"]}] * 500, None, 4e-5, 0.02),
        ([{"doubted": ["cat"]}] * 500, Path("first-round"), 3e-5, 0.05),
    ],
)
def test_the_recipe_suits_the_pairs(pairs, adapter, lr, anchor):
    scored = Path("my data/$cored.jsonl")
    _, _, *flags = shlex.split(next_steps.train(scored, pairs, ModelChoice(None, adapter)))
    args = train.parse_args(flags)
    assert (args.data, args.lr, args.anchor) == (scored, lr, anchor)
    assert args.out == Path("my data/runs/$cored")
