"""Which pairs each optimizer step gets, and this rank's micro-batches of them.

Shapes: B pairs in a micro-batch.
"""

import functools
import itertools
import math
import random
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from vlmkit import (
    batches,
    format1,
    identity,
    models,
    ranks,
    scored,
    shared_row,
    tokens,
    training_data,
)
from vlmkit.errors import InputError, refuse_rows
from vlmkit.identity import ModelId
from vlmkit.models import VLM, ModelChoice
from vlmkit.pairs import Pair
from vlmkit.ranks import print0
from vlmkit.tokens import Encoder
from vlmkit.training_data import Example, TrainingData

WORTH_MENTIONING = 0.2  # the share of tokens that --group-by-image must save to be suggested


class BadPair(InputError):
    """All ranks raise this together and before the step, so the work so far can be saved."""


class MicroBatch(NamedTuple):
    batch: shared_row.Batch  # chosen, rejected, chosen, rejected, ...
    pair_numbers: list[int]  # B places in the list of pairs
    stored_ref_logp: Tensor | None  # (B, 2) from score.py, if they hold for this model
    is_filler: bool  # it only keeps this rank in step with the others, and must count for nothing


class Step(NamedTuple):
    number: int  # from 1
    examples: list[Example]  # of all ranks
    micro_batches: list[MicroBatch]  # of this rank
    photos: dict[int, str]  # by pair number, the hashes of the photos that no score vouches for
    start_time: float


class Prepared(NamedTuple):
    micro_batches: list[MicroBatch]
    photos: dict[int, str]
    faults: list[str]


class Loader(NamedTuple):
    """All that a data worker needs to turn a step's pairs into micro-batches."""

    encoder: Encoder
    reference: ModelId | None  # None: stored log-probs are not to be used
    uses_scores: bool
    format1_encoder: Encoder | None  # the scoring model's, for rows that have only a digest
    micro_batch_size: int
    workers: int


# ---- The order of the pairs ----


def shuffled[T](items: Sequence[T], seed: int, epoch: int) -> list[T]:
    return random.Random(f"{seed} {epoch}").sample(items, len(items))


def plan(
    examples: list,
    batch_size: int,
    epochs: int,
    seed: int,
    max_steps: int | None = None,
    group_by_image: bool = False,
) -> list[list]:
    """The pairs of each step. They depend on the seed, and never on the number of ranks."""
    if max_steps:
        epochs = math.ceil(max_steps / math.ceil(len(examples) / batch_size))
    steps = []
    for epoch in range(epochs):
        if group_by_image:
            groups = shuffled(list(batches.by_image(examples).values()), seed, epoch)
            order = [*group for group in groups]
        else:
            order = shuffled(examples, seed, epoch)
        steps += batches.chunks(order, batch_size)
    return steps[:max_steps]


def tokens_per_pair(steps: list[list[Example]], encoder: Encoder, prefix_tokens: int) -> float:
    """An estimate, which takes every image with its prompt to be `prefix_tokens` long."""
    total = 0
    for step in steps:
        total += prefix_tokens * len(batches.by_image(step))
        responses = set()
        for example in step:
            responses.add((example.image, str(example.prompt), example.chosen))
            responses.add((example.image, str(example.prompt), example.rejected))
        for _, _, response in responses:
            total += len(tokens.encode_response(encoder, response))
    return total / sum(map(len, steps))


def suggest_grouping(steps: list[list[Example]], encoder: Encoder) -> None:
    """Say what --group-by-image would save, judged by the first steps, if that is much."""
    by_number = {example.number: example for example in itertools.chain.from_iterable(steps)}
    examples = list(by_number.values())
    if len(batches.by_image(examples)) == len(examples):
        return
    try:
        photo = tokens.encode_photo(encoder, examples[0].image)
        prefix_tokens = len(tokens.encode_prompt(encoder, photo, examples[0].prompt).prompt)
    except InputError:
        return  # that pair's step will name it
    sample = steps[:20]
    grouped = plan(examples, len(steps[0]), 1, seed=0, group_by_image=True)[: len(sample)]
    now = tokens_per_pair(sample, encoder, prefix_tokens)
    then = tokens_per_pair(grouped, encoder, prefix_tokens)
    if then < (1 - WORTH_MENTIONING) * now:
        saving = f"about {then:.0f} tokens a pair in place of {now:.0f}, {1 - then / now:.0%} fewer"
        print0(f"Pairs share photos, so --group-by-image would process {saving}.")


# ---- From pairs to micro-batches ----


def is_format1(example: Example) -> bool:
    return example.scoring.get("format") == 1 and example.digest is not None


def check_format1(encoder: Encoder, example: Example) -> None:
    pair = Pair(example.where, example.image, example.prompt, example.chosen, example.rejected)
    if format1.digest(encoder, example.scoring, pair) != example.digest:
        cause = f"its text or {example.image} has changed since it was scored"
        raise InputError(f"{cause}; give the right --images, or {scored.SCORE_AGAIN}")


def load_format1_encoder(vlm: VLM, examples: list[Example]) -> Encoder | None:
    """The encoder with which such rows were scored, once a sample of them has passed with it."""
    old = [example for example in examples if is_format1(example)]
    if not old:
        return None
    scoring = old[0].scoring
    name = vlm.choice.name if scoring["weights"] == vlm.id.weights else scoring["model"]
    choice = ModelChoice(name, max_tiles=scoring["max_tiles"], max_length=scoring["max_length"])
    try:
        encoder = models.load_encoder(choice)
    except InputError:
        print0(f"{name} scored this file and is not at hand, so its pairs cannot be checked")
        return None
    faults = []
    for example in training_data.spread(old):
        try:
            check_format1(encoder, example)
        except InputError as error:
            faults.append(f"{example.where}: {error}")
    refuse_rows(faults)
    return encoder


def make_loader(
    vlm: VLM, data: TrainingData, micro_batch_size: int, workers: int, live_reference: bool
) -> Loader:
    """Also says where the reference's log-probs will come from."""
    scoring = data.examples[0].scoring
    differing = [key for key, value in vlm.id._asdict().items() if scoring.get(key) != value]
    reference = None
    if live_reference:
        print0("reference: live (--live-reference)")
    elif not scoring:
        print0("reference: live (the pairs are not scored)")
    elif differing:
        print0(f"reference: live (scored with other {', '.join(differing)})")
    else:
        print0("reference: stored, wherever a pair's photo and tokens are those that were scored")
        reference = vlm.id

    format1_encoder = None
    if data.uses_scores:
        format1_encoder = load_format1_encoder(vlm, data.examples + data.held_out)
    return Loader(
        vlm.encoder, reference, data.uses_scores, format1_encoder, micro_batch_size, workers
    )


def split_step(examples: list[Example], size: int) -> list[tuple[list[list[Example]], bool]]:
    """This rank's micro-batches of a step, as their rows and whether they are fillers."""
    rows = batches.group_into_rows(examples)
    hands = batches.deal_rows(rows, ranks.world_size())
    parts = [(part, False) for part in batches.chunks(hands[ranks.rank()], size)]
    # Every rank must join every exchange of gradients, so one with fewer repeats a short pair.
    filler = ([rows[-1][:1]], True)
    needed = math.ceil(max(map(len, hands)) / size)
    return parts + [filler] * (needed - len(parts))


def encode_example(loader: Loader, example: Example, photo: tokens.Photo) -> list[shared_row.Turn]:
    """Its two turns. Scores hold only for the photo and the text that they came from."""
    if loader.uses_scores and example.image_hash not in (None, photo.hash):
        raise InputError(training_data.changed_photo(example))
    if loader.format1_encoder and is_format1(example):
        check_format1(loader.format1_encoder, example)
    encoder = loader.encoder
    if is_format1(example):  # 0.2.1 scored such a prompt as plain text, and its files must open
        encoder = encoder._replace(turn_markers="")
    responses = [example.chosen, example.rejected]
    return tokens.encode(encoder, photo, example.prompt, responses, example.unfinished)


def prepare_step(loader: Loader, examples: list[Example]) -> Prepared:
    encode_photo = functools.cache(functools.partial(tokens.encode_photo, loader.encoder))
    prepared = Prepared(micro_batches=[], photos={}, faults=[])
    for rows, is_filler in split_step(examples, loader.micro_batch_size):
        groups: list[list[shared_row.Turn]] = []
        numbers = []
        stored = []
        for row in rows:
            groups.append([])
            for example in row:
                try:
                    photo = encode_photo(example.image)
                    turns = encode_example(loader, example, photo)
                except InputError as error:
                    prepared.faults.append(f"{example.where}: {error}")
                    continue
                groups[-1] += turns
                numbers.append(example.number)
                if not (loader.uses_scores and example.image_hash):
                    prepared.photos[example.number] = photo.hash
                digest = loader.reference and identity.logp_digest(loader.reference, *turns)
                if example.ref_logp and digest and digest == example.digest:
                    stored.append(example.ref_logp)
        if not prepared.faults:
            batch = shared_row.collate(groups, loader.encoder.max_shared)
            all_stored = len(stored) == len(numbers)
            ref_logp = torch.tensor(stored, dtype=torch.float32) if all_stored else None
            prepared.micro_batches.append(MicroBatch(batch, numbers, ref_logp, is_filler))
    return prepared


def each_prepared(
    loader: Loader, steps: list[list[Example]], device: torch.device
) -> Iterator[Prepared]:
    """With this rank's micro-batches, and the photos and faults of all ranks."""
    prepare = functools.partial(prepare_step, loader)
    # Forked workers would share the pairs at first, and end up with a copy of them page by page.
    for own in batches.prefetch(prepare, steps, loader.workers, start="spawn"):
        prepared = Prepared(micro_batches=[], photos={}, faults=[])
        for photos, faults in ranks.gather((own.photos, own.faults)):
            prepared.photos.update(photos)
            prepared.faults.extend(fault for fault in faults if fault not in prepared.faults)
        for micro in own.micro_batches:
            if micro.stored_ref_logp is not None:
                on_device = micro.stored_ref_logp.to(device, non_blocking=True)
                micro = micro._replace(stored_ref_logp=on_device)
            prepared.micro_batches.append(micro)
        yield prepared


def each_step(
    loader: Loader, steps: list[list[Example]], steps_done: int, device: torch.device
) -> Iterator[Step]:
    """The steps that are left, with a progress bar."""
    start_time = time.time()
    quiet = ranks.rank() > 0 or steps_done == len(steps)
    left = each_prepared(loader, steps[steps_done:], device)
    progress = tqdm(left, total=len(steps), initial=steps_done, unit="step", disable=quiet)
    for number, prepared in enumerate(progress, start=steps_done + 1):
        if prepared.faults:
            raise BadPair("\n".join(prepared.faults))
        yield Step(number, steps[number - 1], prepared.micro_batches, prepared.photos, start_time)
        start_time = time.time()


def each_held_out(
    loader: Loader, examples: list[Example], device: torch.device
) -> Iterator[MicroBatch]:
    at_a_time = 8 * loader.micro_batch_size * ranks.world_size()
    for prepared in each_prepared(loader, batches.chunks(examples, at_a_time), device):
        if prepared.faults:
            raise BadPair("\n".join([*prepared.faults, "This held-out pass is left out."]))
        yield from prepared.micro_batches
