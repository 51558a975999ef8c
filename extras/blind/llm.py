"""The text-only baseline. Its questions share a row as a VLM's do, with no image in it."""

from typing import TYPE_CHECKING, NamedTuple

import torch
lazy from transformers import AutoModelForCausalLM, AutoTokenizer

from vlmkit import families, identity, machine, models, shared_row, tokens
from vlmkit.answering import Query
from vlmkit.errors import InputError
from vlmkit.models import VLM, ModelChoice
from vlmkit.ranks import print0
from vlmkit.shared_row import Turn
from vlmkit.tokens import Encoder

if TYPE_CHECKING:  # not `lazy`, since a NamedTuple imports its fields' types at once
    from transformers import PreTrainedTokenizerBase


class TextProcessor(NamedTuple):
    """All that answering needs of a processor where there is no image."""

    tokenizer: PreTrainedTokenizerBase


def encode_text(encoder: Encoder, prompt: str) -> Turn:
    ids = encoder.processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}],
        add_generation_prompt=True,
        return_dict=False,
        sanitize_control_tokens=True,  # a question's "</s>" stays text
        enable_thinking=False,  # or Qwen3 would spend the whole token limit on thoughts
    )
    return Turn(ids, [], image="", image_inputs={}, image_start=0)


def encode(encoder: Encoder, query: Query) -> Turn:
    turn = encode_text(encoder, str(query.prompt))
    if len(turn.prompt) >= encoder.max_length:
        cause = f"the prompt leaves no room for an answer in {encoder.max_length} tokens"
        raise InputError(f"{cause}; raise --max-length")
    return turn


def load(choice: ModelChoice, device: torch.device) -> VLM:
    """In a VLM's record, which is what `answering.answer` takes."""
    name = str(choice.name)
    dtype = choice.dtype or machine.default_dtype()
    print0(f"loading {name} on {device.type} in {dtype}")
    with models.naming_load_errors("--llm", name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not tokenizer.chat_template:
            raise InputError(f"--llm {name} is no chat model: it lacks a chat template")
        model = models.load_weights(AutoModelForCausalLM, name, dtype, device)

    encoder = Encoder(
        processor=TextProcessor(tokenizer),
        response_prefix="",
        end_of_turn=tokenizer.eos_token_id,
        max_length=choice.max_length or model.config.get_text_config().max_position_embeddings,
        max_shared=families.sliding_window(model.config),
    )
    words = sorted(set(tokens.encode_response(encoder, models.PROBE_RESPONSE)))
    if not shared_row.can_share_rows(model, encode_text(encoder, models.PROBE_PROMPT), words):
        print0(f"{name} fails the shared-row check, so it answers one question at a time.")
        encoder = encoder._replace(max_shared=0)
    model_id = identity.model_id(model, image_settings="")
    return VLM(model, encoder, choice._replace(dtype=dtype), model_id, base_hash=None)
