"""The text-only baseline. Its questions share a row as a VLM's do, behind the template's opening and no image."""

import math
from argparse import Namespace
from types import SimpleNamespace
from typing import Any

import score
from eval import Query
from score import InputError, say


def encode(encoder: score.Encoder, prompt: str) -> score.Turn:
    ids = encoder.processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}],
        add_generation_prompt=True,
        return_dict=False,
        sanitize_control_tokens=True,  # a question's "</s>" stays text
        enable_thinking=False,  # or Qwen3 would spend the whole token limit on thoughts
    )
    return score.Turn(ids, [], image="", image_inputs={}, image_start=0)


def load(args: Namespace) -> tuple[Any, score.Encoder]:
    from transformers import AutoModelForCausalLM, AutoTokenizer  # takes seconds

    model, tokenizer = score.load_pretrained(AutoModelForCausalLM, AutoTokenizer, args.llm, args.dtype, "--llm")
    if not tokenizer.chat_template:
        raise InputError(f"--llm {args.llm} is no chat model: it lacks a chat template")
    model = model.to(score.start_ranks()).eval().requires_grad_(False)
    config = model.config.get_text_config()
    limits = args.max_length or config.max_position_embeddings, getattr(config, "sliding_window", None) or math.inf
    encoder = score.Encoder(SimpleNamespace(tokenizer=tokenizer), "", tokenizer.eos_token_id, *limits)
    words = sorted(set(score.encode_response(encoder, "There is a small red bus next to two old houses in the image.")))
    if not score.can_share_rows(model, encode(encoder, "Describe a street."), words):
        say(f"{args.llm} fails the shared-row check, so it answers one question at a time: right, but slower.")
        encoder = encoder._replace(max_shared=0)
    return model, encoder


def encode_queries(encoder: score.Encoder, queries: list[Query]) -> SimpleNamespace:
    turns = [encode(encoder, query.prompt) for query in queries]
    too_long = InputError(f"the prompt leaves no room for an answer in {encoder.max_length} tokens; raise --max-length")
    encoded = [[turn] if len(turn.prompt) < encoder.max_length else too_long for turn in turns]
    return SimpleNamespace(queries=queries, encoded=encoded)
