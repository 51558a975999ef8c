"""Decoding on the shared row: an image is encoded, attended and cached once for all its prompts.

A step appends one token for each unfinished answer to its row, masked to see its own branch. When
a row's last answer ends, the next image takes its place, so the batch stays full.

Shapes: R rows, T tokens in a row, S unfinished answers, K the most of those in one row,
D hidden width, V vocabulary.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlmkit import shared_row
from vlmkit.kv_cache import KVCache, Places, round_up
from vlmkit.packed_weights import packed
from vlmkit.shared_row import Model, Turn

ROOM = 512  # the cache is made with so many columns for a row's answers, and grows by as many


class Request(NamedTuple):
    key: str  # the caller's name for it
    turn: Turn
    max_new_tokens: int
    seed: int  # its own, so that a sample does not depend on what else is in the batch


@dataclass
class Answer:
    request: Request
    visible: np.ndarray  # which columns of its row it sees
    position: int  # of the last token that went through the model
    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)


@dataclass
class Row:
    answers: list[Answer]  # those that are not finished
    length: int  # the columns in use


def unfinished(rows: list[Row]) -> list[Answer]:
    return [*row.answers for row in rows]


@torch.no_grad()
def generate(
    model: Model,
    groups: Iterable[list[Request]],
    stops: set[int],
    temperature: float,
    batch_size: int,
    compile: bool = False,
) -> Iterator[dict[str, list[int]]]:
    """The answers' tokens by key, as they end. A group is about one image, and shares a row."""
    if compile:
        decoder = torch.compile(model.get_decoder(), mode="reduce-overhead")  # with CUDA graphs
        yield from decode(model, decoder, groups, stops, temperature, batch_size, fixed_shape=True)
        return
    decoder = model.get_decoder()
    with packed([decoder, model.get_output_embeddings()], batch_size):
        yield from decode(model, decoder, groups, stops, temperature, batch_size, fixed_shape=False)


def decode(
    model: Model,
    decoder: Callable,
    groups: Iterable[list[Request]],
    stops: set[int],
    temperature: float,
    batch_size: int,
    fixed_shape: bool,
) -> Iterator[dict[str, list[int]]]:
    waiting = iter(groups)
    rows: list[Row] = []
    cache = KVCache(rows=batch_size if fixed_shape else 0)

    while True:
        newcomers = list(itertools.islice(waiting, max(batch_size - len(rows), 0)))
        if newcomers:
            moved, hidden = read_prompts(model, cache, newcomers, first_row=len(rows))
            rows += moved
        elif rows:
            moved, hidden = rows, step(model, decoder, cache, rows, fixed_shape)
        else:
            return

        answers = unfinished(moved)
        logits = model.get_output_embeddings()(hidden).float()  # (S, V)
        penalty = model.generation_config.repetition_penalty or 1.0
        finished = {}
        for answer, token in zip(answers, next_tokens(logits, answers, penalty, temperature)):
            answer.tokens.append(token)
            if token in stops or len(answer.tokens) >= answer.request.max_new_tokens:
                finished[answer.request.key] = answer.tokens
        if finished:
            drop_finished(cache, rows, finished)
            yield finished


def read_prompts(
    model: Model, cache: KVCache, groups: list[list[Request]], first_row: int
) -> tuple[list[Row], Tensor]:
    """The groups' rows, and the hidden states (S, D) that predict their answers' first tokens."""
    turns = []
    for group in groups:
        turns.append([request.turn for request in group])
    batch = shared_row.collate(turns)
    count, width = batch.end.shape
    most_tokens = max(sum(request.max_new_tokens for request in group) for group in groups)
    cache.reserve(first_row + count, width + min(most_tokens, ROOM))

    inputs = shared_row.model_inputs(model, batch)
    with cache.attending(model, slice(first_row, first_row + count)):
        hidden = model.base_model(**inputs, use_cache=False).last_hidden_state  # (R, T, D)

    # Qwen has three positions for a token, which are equal for text.
    positions = inputs["position_ids"].reshape(-1, count * width)[0].tolist()
    end = batch.end.numpy()  # (R, T)
    rows = [Row(answers=[], length=int(np.count_nonzero(own))) for own in end]
    for request, last in zip(itertools.chain(*groups), batch.last.tolist()):
        row, column = divmod(last, width)
        visible = np.zeros(width + most_tokens, dtype=bool)
        visible[: column + 1] = column < end[row, : column + 1]
        random = np.random.default_rng(request.seed)
        rows[row].answers.append(Answer(request, visible, positions[last], random))

    row_by_row = batch.last[(batch.last // width).argsort(stable=True)]  # as `unfinished` has them
    return rows, hidden.flatten(0, 1)[row_by_row.to(model.device)]


def step(
    model: Model, decoder: Callable, cache: KVCache, rows: list[Row], fixed_shape: bool
) -> Tensor:
    """Run each answer's newest token -> the hidden states (S, D) that predict the next."""
    slots = max(len(row.answers) for row in rows)
    length = max(row.length + len(row.answers) for row in rows)
    if length >= cache.columns:  # the last column stays spare
        cache.reserve(len(rows), length + ROOM)

    shape = (len(rows), slots)
    length = round_up(length, 16)  # as a GPU's attention wants it
    if fixed_shape:  # a CUDA graph replays one shape at one address, so these must seldom change
        shape = (cache.rows, 2 ** math.ceil(math.log2(slots)))
        length = cache.columns
        for tensor in cache.tensors():
            torch._dynamo.mark_static_address(tensor)

    ids = np.zeros(shape, dtype=np.int64)  # (R, K)
    positions = np.zeros_like(ids)
    columns = np.full_like(ids, cache.columns - 1)
    filled = np.zeros(shape, dtype=bool)
    visible = np.zeros((*shape, length), dtype=bool)  # (R, K, T)
    for number, row in enumerate(rows):
        for slot, answer in enumerate(row.answers):
            answer.position += 1
            answer.visible[row.length] = True
            ids[number, slot] = answer.tokens[-1]
            positions[number, slot] = answer.position
            columns[number, slot] = row.length
            filled[number, slot] = True
            row.length += 1
            visible[number, slot, : row.length] = answer.visible[: row.length]

    def on_device(values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(model.device, non_blocking=True)

    # With a fixed shape the empty slots run too. They write to the spare column, which none sees.
    runs = np.ones_like(filled) if fixed_shape else filled
    row_numbers, slot_numbers = runs.nonzero()
    places = Places(on_device(row_numbers), on_device(slot_numbers), on_device(columns[runs]))
    # Uncompiled, a step is mostly small operations, and inference mode makes each of them cheaper.
    mode = nullcontext() if fixed_shape else torch.inference_mode()
    with cache.attending(model, places), mode:
        outputs = decoder(
            input_ids=on_device(ids[runs])[:, None],
            position_ids=on_device(positions[runs])[:, None],
            attention_mask=cache.step_mask(on_device(visible), model.dtype),
            use_cache=False,
        )
    return outputs.last_hidden_state[on_device(np.flatnonzero(filled[runs])), 0]


def drop_finished(cache: KVCache, rows: list[Row], finished: dict[str, list[int]]) -> None:
    """The last row moves into each that has emptied, so that the rows in use stay together."""
    for number in reversed(range(len(rows))):
        row = rows[number]
        row.answers = [answer for answer in row.answers if answer.request.key not in finished]
        if not row.answers:
            last = rows.pop()
            if last is not row:
                cache.move_row(len(rows), number, last.length)
                rows[number] = last


# ---- Choosing a token ----


def next_tokens(
    logits: Tensor, answers: list[Answer], penalty: float, temperature: float
) -> list[int]:
    if penalty != 1:  # Qwen2.5-VL ships one
        logits = penalize_repeats(logits, answers, penalty)
    if temperature == 0:
        return logits.max(dim=-1).indices.tolist()
    probabilities = (logits / temperature).softmax(dim=-1)
    return sample(probabilities, [answer.random for answer in answers]).tolist()


def penalize_repeats(logits: Tensor, answers: list[Answer], penalty: float) -> Tensor:
    histories = [list({*answer.request.turn.prompt, *answer.tokens}) for answer in answers]
    longest = max(map(len, histories))
    # A history is padded with a token of its own, which changes nothing.
    padded = [history + history[:1] * (longest - len(history)) for history in histories]
    index = torch.tensor(padded, device=logits.device)
    seen = logits.gather(1, index)
    return logits.scatter(1, index, torch.where(seen < 0, seen * penalty, seen / penalty))


def sample(probabilities: Tensor, randoms: list[np.random.Generator]) -> Tensor:
    """(S, V) -> one token for each row (S,), drawn with that row's generator.

    The largest of p / exponential noise is a draw from p. torch.multinomial does just that, and
    spends its time on V random numbers. Drawing a block, then a token in it, takes 2 sqrt(V).
    """
    count, vocabulary = probabilities.shape
    side = math.ceil(math.sqrt(vocabulary))
    blocks = F.pad(probabilities, (0, side**2 - vocabulary)).view(count, side, side)
    draws = np.stack([random.standard_exponential((2, side)) for random in randoms])
    noise = torch.from_numpy(draws).to(blocks.device, blocks.dtype)  # (S, 2, side)

    block = (blocks.sum(dim=2) / noise[:, 0]).argmax(dim=1)  # (S,)
    in_block = blocks[torch.arange(count, device=blocks.device), block]  # (S, side)
    return block * side + (in_block / noise[:, 1]).argmax(dim=1)


# ---- For a model that cannot share a row ----


def generate_alone(
    model: Model, request: Request, stops: set[int], temperature: float
) -> list[int]:
    inputs = shared_row.model_inputs(model, shared_row.collate([[request.turn]], max_shared=0))
    options: dict = {"max_new_tokens": request.max_new_tokens, "do_sample": False}
    if temperature > 0:
        options |= {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
    torch.manual_seed(request.seed)
    ids = model.generate(**inputs, eos_token_id=list(stops), **options)
    return ids[0, len(request.turn.prompt) :].tolist()
