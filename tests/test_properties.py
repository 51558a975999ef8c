"""What must hold for any input, tried on seeded random ones: the row layout, the readers and the math."""

import json
import math
import random
from argparse import Namespace
from collections import Counter

import pytest
import torch
from helpers import load, read_pairs, read_rows, write_rows

import dadpo
import score
import train
from score import InputError

SEEDS = pytest.mark.parametrize("seed", range(10))
PIECES = [
    "a",
    " dog",
    " ",
    "\n",
    "\r\n",
    "\t",
    '"',
    "\\",
    "{",
    "]",
    "[",
    "é",
    "你",
    "🙂",
    "\u2028",
    "\x85",
    "\x0c",
    "\ufeff",
]


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randint(0, 8)))


def random_value(rng, depth=2):
    plain = [None, True, 0, -1, 2**70, 0.5, -1e300, "", "yes", random_text(rng)]
    if depth and rng.random() < 0.3:
        items = [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
        return rng.choice([items, dict(zip(rng.sample(["role", "content", "type", "text", "images"], 3), items))])
    return rng.choice(plain)


# ---- The row ----


@pytest.fixture(scope="module")
def llava(models, pairs):
    """(model, a real turn on each of three images)."""
    model, encoder = load(models("llava15"))
    return model, [both[0] for both in score.encode_items(encoder, read_pairs(pairs)[:3])[0]]


@SEEDS
def test_a_turns_logprob_does_not_depend_on_its_company(seed, llava):
    """Three tokens to draw from make turns that repeat, and responses that begin another turn's prompt."""
    (model, bases), rng = llava, random.Random(seed)

    def tokens(least):
        return rng.choices([10, 11, 12], k=rng.randint(least, 4))

    turns = [t._replace(prompt=t.prompt + tokens(0), response=tokens(1)) for t in rng.choices(bases, k=12)]
    alone = []
    for turn in turns:
        ids = torch.tensor([turn.prompt + turn.response])
        logp = model(input_ids=ids, pixel_values=turn.image_inputs["pixel_values"]).logits[0, :-1].log_softmax(-1)
        alone.append(logp.gather(1, ids[:, 1:].T)[-len(turn.response) :].sum())
    for max_shared in math.inf, 0:
        together = score.response_logprobs(model, score.collate(turns, max_shared), chunk=rng.randint(1, 20))
        torch.testing.assert_close(together, torch.stack(alone), atol=1e-3, rtol=0)


@SEEDS
def test_every_pair_has_its_full_weight_once_an_epoch_on_any_number_of_ranks(seed, monkeypatch):
    rng = random.Random(seed)
    lengths = [rng.choice([1, 50, 9000]) for _ in range(rng.randint(1, 40))]
    pairs = [score.Pair(str(i), f"{rng.randrange(9)}.png", "Q", str(i) * n, "B") for i, n in enumerate(lengths)]
    world, size, seen = rng.randint(1, 8), rng.randint(1, 4), Counter()
    monkeypatch.setenv("WORLD_SIZE", str(world))
    for step in train.plan_steps(pairs, rng.randint(1, 12), 2, seed):
        counts = set()
        for rank in range(world):
            monkeypatch.setenv("RANK", str(rank))
            counts.add(len(micro_batches := train.split_step(step, size)))
            for part, weight in micro_batches:
                assert part
                seen.update({pair: weight * len(step) for pair in part})
        assert len(counts) == 1  # or a rank would wait for ever
    assert dict(seen) == pytest.approx(dict.fromkeys(pairs, 2))


# ---- The readers ----


@SEEDS
def test_rows_read_back_however_they_are_saved(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "rows.jsonl"
    for _ in range(20):
        rows = [{random_text(rng): random_value(rng) for _ in range(3)} for _ in range(rng.randint(1, 5))]
        escape, gap = rng.random() < 0.5, rng.choice(["\n", "\n\n", " \n\t\n"])
        lines = gap.join(json.dumps(row, ensure_ascii=escape) for row in rows)
        text = rng.choice([lines, json.dumps(rows, ensure_ascii=escape, indent=rng.choice([None, 2]))])
        text = rng.choice(["", gap]) + text + rng.choice(["", gap])
        path.write_text(text, rng.choice(["utf-8", "utf-8-sig"]), newline=rng.choice(["\n", "\r\n", "\r"]))
        assert [row for _, row in score.read_records(path)] == rows


@SEEDS
def test_a_cut_file_gives_whole_rows_or_is_refused(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "rows.jsonl"
    rows = [{"text": random_text(rng), "n": rng.random()} for _ in range(3)]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    content = ("\n".join(lines) if seed % 2 else "[" + ",\n".join(lines) + "]").encode()
    for size in range(1, len(content)):
        path.write_bytes(content[:size])
        try:
            read = [row for _, row in score.read_records(path)]
        except InputError as error:
            assert str(path) in str(error)
        else:
            assert [json.dumps(row, ensure_ascii=False) for row in read] == content[:size].decode().strip().split("\n")


@SEEDS
def test_a_scored_row_with_any_value_anywhere_is_usable_or_named(seed, scored, tmp_path):
    rng, (first, second, *_), outcomes = random.Random(seed), read_rows(scored), Counter()
    for _ in range(100):
        rows = [first, second]
        rows[seed % 2] = rows[seed % 2] | {rng.choice([*first, "beta_hat"]): random_value(rng)}
        args = Namespace(data=write_rows(tmp_path / "rows.jsonl", rows), images=None, plain_dpo=False)
        try:
            examples, _ = train.read_scored(args)
            train.set_beta_hat(examples, False)
        except InputError as error:
            outcomes["named"] += 1
            assert "rows.jsonl, line" in str(error)
        else:
            outcomes["usable"] += 1
            assert all(1 <= example.beta_hat <= 2 for example in examples)
    assert len(outcomes) == 2


@SEEDS
def test_any_prompt_has_one_image_or_is_refused(seed):
    rng, used = random.Random(seed), 0
    for _ in range(300):
        parts = [{"type": "image"}, {"type": "text", "text": rng.choice(["Q", "<image>", random_value(rng)])}]
        contents = ["Q", "a <image> b", rng.sample(parts, rng.randint(0, 2)), random_value(rng)]
        roles = rng.choice([["user"], ["system", "user"], ["user", "assistant", "user"], [random_value(rng)]])
        try:
            messages = score.chat_messages([{"role": role, "content": rng.choice(contents)} for role in roles])
        except InputError:
            continue
        used += 1
        assert [m["role"] for m in messages for part in m["content"] if part["type"] == "image"] == ["user"]
    assert used


# ---- The math ----


def random_gaps(seed):
    torch.manual_seed(seed)
    gaps = torch.randn(1 + seed % 3, 5 + 11 * seed, dtype=torch.float64) + 0.5
    gaps[:, 0], gaps[:, 1] = 1.0, gaps[:, 2]  # each scorer is right once, and two pairs tie
    return gaps


@SEEDS
def test_weights_ignore_units_order_and_repetition(seed):
    gaps = random_gaps(seed)
    beta_hat, order = dadpo.difficulty_weights(gaps), torch.randperm(gaps.shape[1])
    units = 10 ** torch.empty(len(gaps), 1, dtype=torch.float64).uniform_(-6, 6)
    assert 1 <= beta_hat.min() < beta_hat.max() <= 2
    torch.testing.assert_close(dadpo.difficulty_weights(gaps * units), beta_hat)
    torch.testing.assert_close(dadpo.difficulty_weights(gaps.flip(0)[:, order]), beta_hat[order])
    torch.testing.assert_close(dadpo.difficulty_weights(gaps.repeat(2, 2)), beta_hat.repeat(2))


@SEEDS
def test_a_pair_that_every_scorer_finds_easier_has_the_larger_weight(seed):
    gaps = random_gaps(seed)
    beta_hat, easier = dadpo.difficulty_weights(gaps), (gaps[:, :, None] > gaps[:, None, :]).all(dim=0)
    assert easier.any() and (beta_hat[:, None] > beta_hat)[easier].all()
    always_wrong = -torch.rand_like(gaps[:1])  # gets no vote
    torch.testing.assert_close(dadpo.difficulty_weights(torch.cat([gaps, always_wrong])), beta_hat)


@SEEDS
def test_the_loss_sees_only_the_margin_and_its_gradient_is_bounded(seed):
    torch.manual_seed(seed)
    logp, ref = -torch.rand(2, 50, 2, dtype=torch.float64) * 10 ** (seed % 5)
    beta_hat, shift = 1 + torch.rand(50, dtype=torch.float64), torch.randn(50, 1, dtype=torch.float64)
    loss = dadpo.dadpo_loss(logp.requires_grad_(), ref, beta_hat, 0.2)
    torch.testing.assert_close(dadpo.dadpo_loss(logp + shift, ref, beta_hat, 0.2), loss)
    margin = 0.2 * beta_hat * ((logp - ref) @ logp.new_tensor([1, -1]))
    torch.testing.assert_close(dadpo.dadpo_loss(logp.flip(1), ref.flip(1), beta_hat, 0.2) - loss, margin)
    pull = 0.2 * beta_hat * torch.sigmoid(-margin)
    torch.testing.assert_close(torch.autograd.grad(loss.sum(), logp)[0], torch.stack([-pull, pull], dim=1))


@SEEDS
def test_quartiles_are_ordered_and_differ_by_a_pair_at_most(seed):
    ease = random_gaps(seed)[0].round()
    quartile = dadpo.quartiles(ease)
    sizes = quartile.bincount(minlength=4)
    assert len(sizes) == 4 and sizes.max() - sizes.min() <= 1
    assert all(ease[quartile == q].max() <= ease[quartile == q + 1].min() for q in range(3))
