"""The decoding loop: its batch, its cache and its samples."""

import numpy as np
import pytest
import torch
from helpers import load, plain_inputs

from vlmkit import generate, tokens
from vlmkit.generate import Request

PROMPT = "Describe this image."


def make_groups(encoder, folder, lengths):
    """A group for each list of answer lengths, each on another image."""
    groups = []
    for image, own_lengths in enumerate(lengths):
        photo = tokens.encode_photo(encoder, str(folder / f"{image}.png"))
        group = []
        for number, length in enumerate(own_lengths):
            turn = tokens.encode_prompt(encoder, photo, PROMPT + " Please" * number)
            group.append(Request(f"{image} {number}", turn, length, seed=number))
        groups.append(group)
    return groups


def run(model, groups, batch_size, temperature=0.0, **options):
    answers = {}
    for finished in generate.generate(model, groups, set(), temperature, batch_size, **options):
        answers |= finished
    return answers


def one_at_a_time(model, groups):
    never = {model.config.image_token_id + 10_000}
    return {r.key: generate.generate_alone(model, r, never, 0.0) for r in sum(groups, [])}


def chi_square_is_plausible(drawn, probabilities):
    """Tokens that are expected fewer than five times count as one."""
    counts = torch.bincount(torch.as_tensor(drawn), minlength=len(probabilities))
    expected = len(drawn) * probabilities
    common = expected >= 5
    chi_square = ((counts - expected)[common] ** 2 / expected[common]).sum()
    chi_square += (counts - expected)[~common].sum() ** 2 / expected[~common].sum().clamp_min(1)
    freedom = common.sum()
    return chi_square < freedom + 4 * (2 * freedom) ** 0.5


def test_the_batch_stays_full_as_answers_end(models, pairs):
    model, encoder = load(models("smolvlm"))
    groups = make_groups(encoder, pairs.parent, [[4], [13], [4], [4], [4]])
    expected = one_at_a_time(model, groups)
    steps = []

    def count_steps(module, inputs, output):
        if output.shape[1] == 1:
            steps.append(len(output))

    model.get_decoder().norm.register_forward_hook(count_steps)
    assert run(model, groups, batch_size=2) == expected
    assert steps == [2] * 12


@pytest.mark.parametrize("batch_size", [1, 2])  # with 1, a newcomer enters the grown cache
def test_the_cache_grows_for_long_answers(batch_size, models, pairs):
    model, encoder = load(models("smolvlm"))
    groups = make_groups(encoder, pairs.parent, [[9], [generate.ROOM // 6] * 8, [3, 5]])
    assert run(model, groups, batch_size) == one_at_a_time(model, groups)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
def test_compiled_steps_are_one_graph_of_one_shape(family, models, pairs, monkeypatch):
    """Traced as for --compile, but with no code generated."""
    model, encoder = load(models(family))
    groups = make_groups(encoder, pairs.parent, [[4], [13], [7], [2], [9]])
    graphs = []
    real_compile = torch.compile

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    def traced(module, mode):
        return real_compile(module, backend=backend, fullgraph=True, dynamic=False)

    monkeypatch.setattr(torch, "compile", traced)
    torch.compiler.reset()
    assert run(model, groups, batch_size=3, compile=True) == one_at_a_time(model, groups)
    assert len(graphs) == 1


def test_empty_slots_of_a_fixed_shape_disturb_no_answer(models, pairs):
    model, encoder = load(models("smolvlm"))
    groups = make_groups(encoder, pairs.parent, [[9, 4, 6], [13], [7, 2], [2], [9]])
    with torch.compiler.set_stance("force_eager"):
        assert run(model, groups, batch_size=3, compile=True) == one_at_a_time(model, groups)


@pytest.mark.parametrize("vocabulary", [1, 7, 49, 200])
def test_sample_draws_from_its_probabilities(vocabulary):
    torch.manual_seed(0)
    logits = torch.randn(vocabulary)
    logits[1::3] = -torch.inf
    probabilities = logits.softmax(0)
    randoms = [np.random.default_rng(0)] * 20_000
    drawn = generate.sample(probabilities.expand(len(randoms), -1), randoms)
    assert probabilities[drawn].all()
    assert chi_square_is_plausible(drawn, probabilities)


def test_samples_follow_the_distribution_of_generate(models, pairs):
    model, encoder = load(models("qwen2_5_vl"))
    model.generation_config.repetition_penalty = 3.0
    request = make_groups(encoder, pairs.parent, [[1]])[0][0]
    group = [request._replace(key=str(seed), seed=seed) for seed in range(4000)]
    drawn = [ids[0] for ids in run(model, [group], 1, temperature=0.7).values()]

    def probabilities(temperature):
        inputs = plain_inputs(encoder.processor, pairs.parent / "0.png", PROMPT)
        options = {"temperature": temperature, "top_k": 0, "top_p": 1.0, "max_new_tokens": 1}
        own = model.generate(**inputs, **options, return_dict_in_generate=True, output_scores=True)
        return own.scores[0][0].softmax(0)

    assert chi_square_is_plausible(drawn, probabilities(0.7))
    assert not chi_square_is_plausible(drawn, probabilities(0.9))
