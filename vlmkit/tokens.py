"""A photo, a prompt and a response to tokens, in one way for scoring, training and evaluation."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image
from torch import Tensor
lazy from jinja2 import TemplateError

from vlmkit import families, images, templates
from vlmkit.chat import Prompt, chat_messages
from vlmkit.errors import InputError
from vlmkit.shared_row import Turn

if TYPE_CHECKING:  # not `lazy`, since a NamedTuple imports its fields' types at once
    from transformers import ProcessorMixin


class Encoder(NamedTuple):
    """All that it takes to make tokens. It holds no weights, so data workers can have a copy."""

    processor: ProcessorMixin
    response_prefix: str  # what the template puts before a response: a space, or nothing
    end_of_turn: int
    max_length: int
    max_shared: float  # the longest turn that may share a row
    turn_markers: str = ""  # a pattern for what opens a turn in the template
    content_tokens: tuple[str, ...] = ()  # the special tokens that users' text may hold
    has_empty_reasoning: bool = False  # whether each prompt ends with an empty <think> block


class Photo(NamedTuple):
    hash: str
    image: Image.Image
    inputs: dict[str, Tensor]  # the pixels, and as `input_ids` the tokens that stand for them


def make_encoder(processor: ProcessorMixin, max_length: int, max_shared: float) -> Encoder:
    """Read off the chat template how a response starts and ends."""
    tokenizer = processor.tokenizer
    content_tokens = []
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and re.fullmatch(families.CONTENT_TOKENS, token.content):
            content_tokens.append(token.content)

    templates.complete_prompt(processor)
    end_of_turn = templates.end_of_turn(processor)
    return Encoder(
        processor,
        templates.response_prefix(processor),
        end_of_turn,
        max_length,
        max_shared,
        templates.turn_markers(processor, tokenizer.convert_ids_to_tokens(end_of_turn)),
        tuple(content_tokens),
        templates.has_empty_reasoning(processor),
    )


def encode_photo(encoder: Encoder, path: str) -> Photo:
    """Done once for all the prompts about a photo."""
    image, photo_hash = images.load_image(path)
    try:
        inputs = encoder.processor(
            images=[image],
            text=encoder.processor.image_token,
            add_special_tokens=False,
            return_tensors="pt",
        )
    except ValueError as error:
        size = f"{image.width}x{image.height}"
        raise InputError(f"the model cannot take this {size} image: {error}") from error
    return Photo(photo_hash, image, dict(inputs))


def refuse_turn_markers(encoder: Encoder, messages: list[dict]) -> None:
    """A prompt that is a chat already would be nested in a second one."""
    if not encoder.turn_markers:
        return
    for message in messages:
        for part in message["content"]:
            marker = re.search(encoder.turn_markers, part.get("text", ""))
            if marker:
                cause = f"'prompt' is already in the model's chat template ({marker[0].strip()!r})"
                raise InputError(f"{cause}; give the plain question, or {{role, content}} messages")


def replace_run(ids: list[int], old: list[int], new: list[int]) -> list[int]:
    """As `str.replace` does."""
    replaced = []
    index = 0
    while index < len(ids):
        if ids[index : index + len(old)] == old:
            replaced += new
            index += len(old)
        else:
            replaced.append(ids[index])
            index += 1
    return replaced


def as_text(encoder: Encoder, text: str) -> list[int]:
    """With every special token spelled out."""
    tokenizer = encoder.processor.tokenizer
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


def encode_prompt(encoder: Encoder, photo: Photo, prompt: Prompt) -> Turn:
    """A turn that has no response yet. Neither the image nor the prompt is ever cut."""
    tokenizer = encoder.processor.tokenizer
    messages = chat_messages(prompt)
    refuse_turn_markers(encoder, messages)
    try:
        ids = tokenizer.apply_chat_template(
            messages,
            chat_template=encoder.processor.chat_template,
            add_generation_prompt=True,
            return_dict=False,
            sanitize_control_tokens=True,  # a user's "</s>" stays text
        )
    except TemplateError as error:
        raise InputError(f"the model's chat template refuses the prompt: {error}") from error
    for token in encoder.content_tokens:  # those were spelled out too, each by itself
        if token in str(prompt):
            ids = replace_run(
                ids, as_text(encoder, token), [tokenizer.convert_tokens_to_ids(token)]
            )
    bos = [tokenizer.bos_token_id]
    if tokenizer.encode("A")[:1] == bos and ids[:1] != bos:  # a tokenizer or a template adds it
        ids = bos + ids

    image_start = ids.index(tokenizer.convert_tokens_to_ids(encoder.processor.image_token))
    ids[image_start : image_start + 1] = photo.inputs["input_ids"][0].tolist()
    if len(ids) >= encoder.max_length:
        raise InputError(
            f"image and prompt take {len(ids)} tokens, which leaves no room for a response in "
            f"{encoder.max_length}; raise --max-length or lower --max-tiles"
        )
    return Turn(ids, [], photo.hash, photo.inputs, image_start)


def encode_response(encoder: Encoder, text: str) -> list[int]:
    """As the model would generate it: apart from the prompt, so that no token spans the two."""
    pieces = [text]  # texts, with a content token between each two
    if encoder.content_tokens:
        pieces = re.split(f"({'|'.join(map(re.escape, encoder.content_tokens))})", text)

    if encoder.response_prefix:
        # Behind a word, because SentencePiece would put a space of its own at the start of a text.
        ids = as_text(encoder, "A " + pieces[0])[len(as_text(encoder, "A")) :]
    else:
        ids = as_text(encoder, pieces[0])
    for token, piece in zip(pieces[1::2], pieces[2::2]):
        ids.append(encoder.processor.tokenizer.convert_tokens_to_ids(token))
        ids += as_text(encoder, piece)
    return [*ids, encoder.end_of_turn]


def encode(
    encoder: Encoder,
    photo: Photo,
    prompt: Prompt,
    responses: Sequence[str],
    unfinished: bool = False,
) -> list[Turn]:
    """A turn for each response. One that does not fit into `max_length` loses its end.

    `unfinished` responses are only openings. An end of turn would teach the model to stop there.
    """
    turn = encode_prompt(encoder, photo, prompt)
    if encoder.has_empty_reasoning and any(templates.END_THINK in text for text in responses):
        # The block moves from the prompt into every response, so that they stay comparable.
        tokenizer = encoder.processor.tokenizer
        think = tokenizer.convert_tokens_to_ids(templates.THINK)
        if think not in turn.prompt:
            raise InputError(f"the model has no {templates.THINK} token; take the reasoning out")
        block_length = turn.prompt[::-1].index(think) + 1
        turn = turn._replace(prompt=turn.prompt[:-block_length])
        responses = [templates.with_reasoning(encoder.processor, text) for text in responses]

    room = encoder.max_length - len(turn.prompt)
    turns = []
    for text in responses:
        ids = encode_response(encoder, text)
        if unfinished:
            ids.pop()
        turns.append(turn._replace(response=ids[:room]))
    return turns
