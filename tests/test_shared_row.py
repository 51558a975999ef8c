"""The shared row against the model's plain forward, and the start-up check that guards it."""

import math
import random

import pytest
import tiny
import torch
from helpers import (
    SMOLVLM,
    add_random_adapter,
    load,
    plain_inputs,
    plain_logprobs,
    read_pairs,
    relative_error,
    shared_logprobs,
)

import score
import train


def test_worked_layout():
    ids, depth, end, paths = score.share_prefixes([(1, 2, 4, 5), (1, 2, 3)])
    assert (ids, depth, end) == ([1, 2, 3, 4, 5], [0, 1, 2, 2, 3], [5, 5, 3, 5, 5])
    assert paths == [[0, 1, 3, 4], [0, 1, 2]]


@pytest.mark.parametrize("seed", range(30))
def test_each_token_sees_exactly_its_own_past(seed):
    rng = random.Random(seed)
    sequences = [tuple(rng.choices(range(3), k=rng.randint(1, 7))) for _ in range(rng.randint(1, 9))]
    ids, depth, end, paths = score.share_prefixes(sequences)
    assert len(ids) == len({s[:n] for s in sequences for n in range(1, len(s) + 1)})  # no prefix is there twice
    for sequence, path in zip(sequences, paths):
        for position, token in enumerate(path):
            assert depth[token] == position
            assert tuple(ids[j] for j in range(len(ids)) if j <= token < end[j]) == sequence[: position + 1]


def assert_matches_plain_forward(model, encoder, pairs):
    add_random_adapter(model, std=0.01)
    weights, results = train.adapter_weights(model), []
    for logprobs in shared_logprobs, plain_logprobs:
        logp = logprobs(model, encoder, pairs)
        mix = torch.linspace(-1, 2, logp.numel()).view_as(logp)  # so that no two errors cancel
        results.append((logp.double(), dict(zip(weights, torch.autograd.grad((logp * mix).sum(), weights.values())))))
    (ours, our_gradients), (plain, plain_gradients) = results
    assert (ours - plain).abs().max() < 1e-3
    assert relative_error(our_gradients, plain_gradients) < 1e-3


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_ragged_batch_matches_plain_forward(family, models, pairs):
    model, encoder = load(models(family))
    assert_matches_plain_forward(model, encoder, read_pairs(pairs))


def test_real_smolvlm_matches_plain_forward(pairs):
    model, encoder = load(SMOLVLM, max_tiles=1)
    first, second, *_ = read_pairs(pairs)
    assert_matches_plain_forward(model, encoder, [first, second])
    with torch.no_grad():
        logp = shared_logprobs(model, encoder, [second, second._replace(image=first.image)])
    assert (logp[0] - logp[1]).abs().min() > 1e-3


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_changing_the_image_changes_the_logprobs(family, models, pairs):
    first, second, *_ = read_pairs(pairs)
    logp = shared_logprobs(*load(models(family)), [first, first._replace(image=second.image)])
    assert (logp[0] - logp[1]).abs().min() > 1e-2


def test_an_image_has_one_row_and_the_head_sees_only_responses(models, pairs):
    model, encoder = load(models("llava15"))
    first, *_, last = read_pairs(pairs)
    turns = [turn for both in score.encode_items(encoder, [first, last])[0] for turn in both]
    batch, seen = score.collate(turns), []
    model.lm_head.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    chunked = score.response_logprobs(model, batch, chunk=4)
    assert len(batch.inputs["input_ids"]) == len(batch.inputs["pixel_values"]) == 1
    assert max(seen) == 4
    assert sum(seen) == len({tuple(t.response[:n]) for t in turns for n in range(1, len(t.response) + 1)})
    torch.testing.assert_close(chunked, score.response_logprobs(model, batch))


def test_a_long_sum_in_bfloat16_is_taken_in_float32(models, pairs):
    model, encoder = load(models("llava15"), "bfloat16")
    ((turn, _),), _ = score.encode_items(encoder, read_pairs(pairs)[:1])
    batch, logits = score.collate([turn._replace(response=list(range(300, 800)))]), []
    model.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output))
    logp = score.response_logprobs(model, batch)
    exact = torch.cat(logits).double().log_softmax(-1).gather(1, batch.target[:, None]).sum()
    assert logp.dtype == torch.float32
    assert abs(logp.item() - exact.item()) < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_start_up_check_passes_the_seven_families(family, dtype, models, pairs):
    model, encoder = load(models(family), dtype)
    assert score.check_model(model, encoder, read_pairs(pairs)).max_shared == math.inf


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", tiny.OTHERS)
def test_other_models_run_one_response_a_row(family, dtype, models, pairs, capsys):
    model, encoder = load(models(family), dtype)
    encoder = score.check_model(model, encoder, read_pairs(pairs))
    assert encoder.max_shared == 0
    assert "one response a row" in capsys.readouterr().out
    if dtype == "float32":
        assert_matches_plain_forward(model, encoder, read_pairs(pairs))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_start_up_check_catches_wrong_positions(dtype, models, pairs, monkeypatch):
    model, encoder = load(models("qwen2_5_vl"), dtype)
    inputs = score.model_inputs

    def plain_positions(model, batch):
        return inputs(model, batch) | ({"position_ids": batch.depth} if batch.shared else {})

    monkeypatch.setattr(score, "model_inputs", plain_positions)
    assert score.check_model(model, encoder, read_pairs(pairs)).max_shared == 0


def test_a_model_that_rescales_its_logits_is_refused(models, pairs):
    model, encoder = load(models("llava15"))
    model.register_forward_hook(lambda module, inputs, output: output.__setitem__("logits", output.logits / 2))
    with pytest.raises(score.InputError, match="not supported"):
        score.check_model(model, encoder, read_pairs(pairs))


def test_turns_longer_than_a_sliding_window_get_their_own_rows(models, pairs, tmp_path):
    model, encoder = load(models("llava_next"))
    model.config.text_config.sliding_window = 24
    model.save_pretrained(tmp_path)
    encoder.processor.save_pretrained(tmp_path)
    model, encoder = load(str(tmp_path))
    assert encoder.max_shared == 24
    assert_matches_plain_forward(model, encoder, read_pairs(pairs))


@pytest.mark.parametrize("family", [*tiny.FAMILIES, SMOLVLM])
def test_tokens_are_the_prompt_the_response_and_one_end_of_turn(family, models, pairs):
    model, encoder = load(SMOLVLM, max_tiles=1) if family == SMOLVLM else load(models(family))
    tokenizer, stops = encoder.processor.tokenizer, model.generation_config.eos_token_id
    assert encoder.end_of_turn in (stops if isinstance(stops, list) else [stops])
    for pair, turns in zip(read_pairs(pairs), score.encode_items(encoder, read_pairs(pairs))[0]):
        for text, turn in zip((pair.chosen, pair.rejected), turns):
            assert turn.prompt == plain_inputs(encoder.processor, pair.image, pair.prompt)["input_ids"][0].tolist()
            assert turn.response.index(encoder.end_of_turn) == len(turn.response) - 1
            whole = tokenizer.decode(turn.prompt + turn.response[:-1])
            assert whole == tokenizer.decode(turn.prompt) + encoder.lead + text
    assert encoder.lead == (" " if family in ("llava15", "llava_next", "smolvlm", SMOLVLM) else "")


def test_no_kernels_are_fetched_from_the_hub(models):
    assert not load(models("llava15"))[0].use_kernels


def test_llava15_gets_its_own_recipe(models, pairs):
    _, encoder = load(models("llava15"))
    wide = read_pairs(pairs)[3]
    ((turn, _),), _ = score.encode_items(encoder, [wide])
    text = (
        "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, "
        f"detailed, and polite answers to the user's questions. USER: {'<image>' * 16}\nDescribe this image. "
        "ASSISTANT: A dog</s>"
    )
    assert turn.prompt + turn.response == encoder.processor.tokenizer.encode(text)
    assert turn.image_inputs["pixel_values"][0, :, :8].abs().max() < 0.02  # padding in the mean colour, not a crop


def test_another_model_of_llavas_class_keeps_its_own_settings(models, tmp_path):
    from transformers import AutoProcessor

    load(models("llava15"))[0].save_pretrained(tmp_path)
    processor = AutoProcessor.from_pretrained(models("llava15"))
    processor.chat_template = "<s>[chat]" + processor.chat_template
    processor.save_pretrained(tmp_path)
    _, encoder = load(str(tmp_path))
    assert encoder.processor.chat_template == processor.chat_template
    assert not encoder.processor.image_processor.do_pad


@pytest.mark.parametrize("family", [*tiny.FAMILIES, SMOLVLM])
def test_special_tokens_in_users_text_stay_text(family, models, pairs):
    _, encoder = load(SMOLVLM, max_tiles=1) if family == SMOLVLM else load(models(family))
    tokenizer, pair = encoder.processor.tokenizer, read_pairs(pairs)[0]
    end, image = tokenizer.decode(encoder.end_of_turn), encoder.processor.image_token
    odd = pair._replace(prompt=f"Stop {end} here {{{{ 1 + 1 }}}}", chosen=f"a {image} b {end} c")
    (clean, _), (turn, _) = score.encode_items(encoder, [pair, odd])[0]
    special = {encoder.end_of_turn, tokenizer.convert_tokens_to_ids(image)}
    assert [t for t in turn.prompt if t in special] == [t for t in clean.prompt if t in special]
    assert not special & set(turn.response[:-1])
    assert odd.prompt in tokenizer.decode(turn.prompt)
    assert tokenizer.decode(turn.response[:-1]).strip() == odd.chosen


def test_the_image_marker_places_the_image(models, pairs):
    _, encoder = load(models("qwen2_5_vl"))
    pair = read_pairs(pairs)[0]
    prompts = (
        "Why?",
        "<image>\nWhy?",
        [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Why?"}]}],
    )
    variants = [pair._replace(prompt=prompt) for prompt in (*prompts, "Why?\n<image>")]
    bare, marked, typed, trailing = (turns[0] for turns in score.encode_items(encoder, variants)[0])
    assert bare.prompt == marked.prompt == typed.prompt
    assert trailing.image_start > bare.image_start
    _, encoder = load(models("llava_next"))  # its template moves the image to the front
    ((turn, _),), _ = score.encode_items(encoder, [pair._replace(prompt="Look at <image> and count.")])
    assert "Look at and count." in encoder.processor.tokenizer.decode(turn.prompt)


@pytest.mark.parametrize("family", tiny.FAMILIES[1:])
def test_max_tiles_shrinks_large_images(family, models, pairs, tmp_path):
    from PIL import Image

    pair = read_pairs(pairs)[2]
    Image.open(pair.image).resize((900, 700)).save(tmp_path / "large.png")
    large, lengths = [pair._replace(image=str(tmp_path / "large.png"))], []
    for max_tiles in None, 1:
        model, encoder = load(models(family), max_tiles=max_tiles)
        if "qwen" in family and not max_tiles:
            encoder.processor.image_processor.size.longest_edge = 10**7  # as the published models have it
        if "qwen" in family and max_tiles:
            encoder.processor.image_processor.size.longest_edge = 10**7
            score.cap_tiles(encoder.processor, model.config, max_tiles)
        lengths.append(len(score.encode_items(encoder, large)[0][0][0].prompt))
    assert lengths[1] < lengths[0]
    assert_matches_plain_forward(model, encoder, large)
