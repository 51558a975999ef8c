"""Answers on the shared row against `model.generate`, one question at a time."""

from argparse import Namespace

import pytest
import tiny
from helpers import HISTORY, SMOLVLM, add_random_adapter, load, plain_inputs

import eval as evaluation
import score
from eval import Query

PROMPTS = ["Is there a dog in the image?", "Is there a cat in the image?", "Describe this image.", HISTORY]


def answer(model, encoder, queries, folder, temperature=0.0, micro_batch_size=3, seed=0):
    args = Namespace(micro_batch_size=micro_batch_size, workers=0, seed=seed)
    return evaluation.answer(model, encoder, queries, folder, args, temperature)


def plain_answer(model, encoder, query):
    inputs = plain_inputs(encoder.processor, query.image, query.prompt)
    eos = model.generation_config.eos_token_id
    stops = [encoder.end_of_turn, *(eos if isinstance(eos, list) else [eos])]
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=query.max_new_tokens, eos_token_id=stops)
    return encoder.processor.tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


@pytest.mark.parametrize("family", tiny.FAMILIES + tiny.OTHERS)
def test_greedy_answers_equal_generate(family, models, pairs, tmp_path):
    model, encoder = load(models(family))
    model.generation_config.eos_token_id = [encoder.end_of_turn, *range(300, 340)]  # so that some answers end early
    queries = [
        Query("", str(pairs.parent / f"{image}.png"), prompt, max_new_tokens=3 + 5 * image + i)
        for image in range(4)
        for i, prompt in enumerate(PROMPTS[image:])
    ]
    encoder = score.check_model(model, encoder, queries)
    add_random_adapter(model)
    expected = [plain_answer(model, encoder, query) for query in queries]
    assert len(set(expected)) > 5
    assert answer(model, encoder, queries, tmp_path) == expected


def test_greedy_answers_equal_generate_on_real_smolvlm(pairs, tmp_path):
    model, encoder = load(SMOLVLM, max_tiles=1)
    asked = [(0, PROMPTS[0] + evaluation.SHORT), (0, PROMPTS[2]), (2, "What colours do you see?")]
    queries = [Query("", str(pairs.parent / f"{image}.png"), prompt, 14) for image, prompt in asked]
    assert answer(model, encoder, queries, tmp_path) == [plain_answer(model, encoder, query) for query in queries]


def test_an_image_is_encoded_once_and_a_repeated_question_answered_once(models, pairs, tmp_path):
    model, encoder = load(models("llava15"))
    images, answering = [], []
    model.model.multi_modal_projector.register_forward_hook(lambda module, _, output: images.append(len(output)))
    model.lm_head.register_forward_hook(lambda module, _, output: answering.append(len(output)))
    queries = [
        Query(str(n), str(pairs.parent / f"{i}.png"), p, 1) for n in range(3) for i in (0, 1) for p in PROMPTS[:3]
    ]
    answers = answer(model, encoder, queries, tmp_path)
    assert (images, answering) == ([2], [6])
    assert answers == answers[:6] * 3
    assert answer(model, encoder, queries, tmp_path) == answers  # now from the journal
    assert images == [2]


def test_samples_differ_and_follow_the_seed(models, pairs, tmp_path):
    model, encoder = load(models("llava15"))
    queries = [Query("", str(pairs.parent / "0.png"), "Describe this image.", 8, sample) for sample in range(4)]
    runs = [answer(model, encoder, queries, tmp_path / str(i), 1.0, seed=seed) for i, seed in enumerate([0, 0, 1])]
    assert len(set(runs[0])) == 4
    assert runs[0] == runs[1] != runs[2]
