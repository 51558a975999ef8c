"""The work around score.py's loop: preparing its batches, resuming, and writing the scored file."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm
lazy from open_clip import SimpleTokenizer

from vlmkit import (
    clip,
    files,
    format1,
    identity,
    journal,
    models,
    outputs,
    ranks,
    scored,
    shared_row,
    tokens,
)
from vlmkit.clip import Clip
from vlmkit.errors import InputError, refuse_rows
from vlmkit.identity import ModelId
from vlmkit.journal import Job, Journal
from vlmkit.models import VLM
from vlmkit.pairs import SHEET_SUFFIXES, PairFile, text_hash
from vlmkit.tokens import Encoder


class ScoringBatch(NamedTuple):
    """B pairs on I images. Texts and turns come as chosen, rejected, chosen, rejected, ..."""

    for_vlm: shared_row.Batch
    pixels: Tensor  # (I, 3, H, W) for CLIP
    clip_tokens: Tensor  # (2 B, 77)
    image_of: Tensor  # (2 B,) each text's image
    facts: dict[str, dict]  # by each pair's key: its token counts and hashes


class Work(NamedTuple):
    out: Path
    overwrite: bool
    pair_file: PairFile
    vlm: VLM
    clip: Clip


def bad_rows_path(out: Path) -> Path:
    return Path(f"{out}.bad-rows.txt")


def wrote_bad_rows(out: Path) -> bool:
    """We keep the journal for as long as there are bad rows."""
    return bool(outputs.owned(outputs.work_folder(out))) or format1.has_work_folder(out)


def earlier_scoring(out: Path) -> dict:
    """How the file at `out` was scored."""
    with suppress(InputError):  # it is not even JSON
        _, first = next(files.read_records(out), ("", {}))
        scoring = scored.scoring_of(first)
        if scoring:
            return format1.upgrade_scoring(scoring) if scoring.get("format") == 1 else scoring
    raise outputs.in_the_way(out)


def check_out(out: Path, data: Path, overwrite: bool) -> None:
    """Refuse what can be refused before the pairs are read and the models are loaded."""
    data_hash = identity.file_hash(data)
    outputs.check_file(out, [data], overwrite=True)
    if out.suffix.lower() in SHEET_SUFFIXES:
        raise InputError(f"--out {out}: a scored file is JSON Lines, so call it {out.stem}.jsonl")
    if ranks.rank() == 0:
        outputs.refuse_if_locked(outputs.file_lock(out), out)
    if bad_rows_path(out).exists() and not wrote_bad_rows(out):
        raise outputs.in_the_way(bad_rows_path(out))
    if out.exists():
        changes = outputs.differences(earlier_scoring(out), {"data": data_hash})
        if not overwrite:
            outputs.refuse_another_run(out, changes)


def scorers(work: Work) -> dict:
    """What decides a pair's scores, beside the pair."""
    return models.settings(work.vlm) | work.clip.settings


def is_finished(work: Work, photos: dict[str, str]) -> bool:
    """A file at --out stands only for the scorers, the text and the photos that it came from."""
    if work.overwrite or not work.out.exists():
        return False
    wanted = {"model": work.vlm.choice.name, "images": work.pair_file.images} | scorers(work)
    outputs.refuse_another_run(work.out, outputs.differences(earlier_scoring(work.out), wanted))
    if bad_rows_path(work.out).exists():  # the rows that were skipped get another try
        return False

    pairs = work.pair_file.pairs
    records = list(files.read_records(work.out))
    if len(records) != len(pairs):
        outputs.refuse_another_run(work.out, [f"it has {len(records)} of {len(pairs)} pairs"])
    faults = []
    for pair, (where, fields) in zip(tqdm(pairs, delay=2, leave=False), records):
        if "image_hash" in fields:
            holds = fields["image_hash"] == photos[pair.image] and not scored.text_changed(fields)
        else:
            digest = format1.digest(work.vlm.encoder, scored.scoring_of(fields), pair)
            holds = fields.get("digest") == digest
        if not holds:
            faults.append(f"{where}: its text or {pair.image} has changed since it was scored")
    refuse_rows(faults, "; add --overwrite to score again")
    return True


@contextmanager
def begin(work: Work, micro_batch_size: int) -> Iterator[Journal | None]:
    """Hold --out for this job, and find the pairs that are left. None: the file is finished."""
    pairs = work.pair_file.pairs
    photos = identity.photo_hashes(pair.image for pair in pairs)

    # The data file's hash is in no key, so that fixing one pair keeps the others' scores.
    scorers_key = identity.fingerprint(scorers(work))
    keys = []
    for pair in pairs:
        keys.append(identity.fingerprint(scorers_key, photos[pair.image], text_hash(pair)))

    with outputs.begin_work(work.out, "score", work.overwrite) as folder:
        if is_finished(work, photos):
            yield None
        else:
            yield journal.begin(folder, pairs, keys, micro_batch_size)


def was_cut(encoder: Encoder, turn: shared_row.Turn) -> bool:
    fills_the_room = len(turn.prompt) + len(turn.response) == encoder.max_length
    return fills_the_room and turn.response[-1] != encoder.end_of_turn


def prepare(
    encoder: Encoder,
    model_id: ModelId,
    transform: Callable[[Image.Image], Tensor],
    tokenizer: SimpleTokenizer,
    job: Job,
) -> tuple[ScoringBatch | None, dict[str, dict]]:
    """The batch of the job's usable pairs, and an "error" for each other one, by its key."""
    encode_photo = functools.cache(functools.partial(tokens.encode_photo, encoder))
    keys = iter(job.keys)
    facts, errors = {}, {}
    groups: list[list[shared_row.Turn]] = []
    pixels, clip_tokens, image_of = [], [], []
    for row in job.rows:
        turns = []
        for pair, key in zip(row, keys):
            try:
                photo = encode_photo(pair.image)
                chosen, rejected = tokens.encode(
                    encoder, photo, pair.prompt, [pair.chosen, pair.rejected], pair.unfinished
                )
            except InputError as error:
                errors[key] = {"error": str(error)}
                continue
            clip_chosen, chosen_is_cut = clip.tokenize(tokenizer, pair.chosen)
            clip_rejected, rejected_is_cut = clip.tokenize(tokenizer, pair.rejected)
            facts[key] = {
                "prompt_tokens": len(chosen.prompt),
                "chosen_tokens": len(chosen.response),
                "rejected_tokens": len(rejected.response),
                "mllm_cut": was_cut(encoder, chosen) or was_cut(encoder, rejected),
                "clip_cut": chosen_is_cut or rejected_is_cut,
                "clip_identical": torch.equal(clip_chosen, clip_rejected),
                "image_hash": photo.hash,
                "text_hash": text_hash(pair),
                "digest": identity.logp_digest(model_id, chosen, rejected),
            }
            turns += [chosen, rejected]
            clip_tokens += [clip_chosen, clip_rejected]
            image_of += [len(groups), len(groups)]
        if turns:
            groups.append(turns)
            pixels.append(transform(photo.image))
    if not groups:
        return None, errors
    rows = shared_row.collate(groups, encoder.max_shared)
    texts = torch.stack(clip_tokens)
    return ScoringBatch(rows, torch.stack(pixels), texts, torch.tensor(image_of), facts), errors


def each_batch(work: Work, left: Journal | None, workers: int) -> Iterator[ScoringBatch]:
    """This rank's share of the pairs that are left."""
    if left is None:
        return
    prepare_job = functools.partial(
        prepare, work.vlm.encoder, work.vlm.id, work.clip.transform, work.clip.tokenizer
    )
    for batch, errors in journal.each_job(left, prepare_job, workers):
        if errors:
            journal.record(left, errors)
        if batch is not None:
            yield batch


def record(left: Journal | None, batch: ScoringBatch, scores: dict[str, Tensor]) -> None:
    """Keep a batch's scores, (B,) under each name, so that a rerun need not compute them."""
    assert left is not None
    results = {}
    by_pair = torch.stack(list(scores.values()), dim=1).tolist()
    for (key, facts), values in zip(batch.facts.items(), by_pair, strict=True):
        named = dict(zip(scores, values))
        if all(map(math.isfinite, values)):
            results[key] = facts | named
        else:
            results[key] = {"error": f"a score is not finite: {named}"}
    journal.record(left, results)


def write_scored_file(work: Work, left: Journal | None, skip_bad_rows: bool) -> list[dict]:
    """Rank 0 gets the file's rows, and the other ranks get none."""
    results = journal.collect(left) if left else []
    if ranks.rank() > 0:
        return []
    folder = outputs.work_folder(work.out)
    if left is None:
        outputs.remove_all(folder)  # a kill may have left it
        return [fields for _, fields in files.read_records(work.out)]

    scoring = {"format": outputs.FORMAT} | models.notes(work.vlm) | scorers(work)
    scoring["sample_hash"] = identity.sample_hash(work.vlm.model)
    scoring |= {"images": work.pair_file.images, "data": work.pair_file.hash}
    records = []
    faults = list(work.pair_file.faults)
    for pair, given, result in zip(work.pair_file.pairs, work.pair_file.records, results):
        if "error" in result:
            faults.append(f"{pair.where}: {result['error']}")
        else:
            records.append(given | result | {"scoring": scoring})
    if faults:
        files.write_atomic(bad_rows_path(work.out), "\n".join(faults) + "\n")
        ranks.print0(f"{len(faults)} bad row(s) are listed in {bad_rows_path(work.out)}")
    if not (skip_bad_rows and records):
        refuse_rows(faults, "; the others are kept, so fix these or add --skip-bad-rows")

    files.write_atomic(work.out, files.json_lines(records))
    if faults:
        outputs.write(
            folder, outputs.WORK_FINISHED, ""
        )  # the scores stay, for when those rows are fixed
    else:
        bad_rows_path(work.out).unlink(missing_ok=True)
        outputs.remove_all(folder)
    return records


def print_outcome(work: Work, left: Journal | None, records: list[dict]) -> None:
    def count(key: str) -> int:
        return sum(fields[key] for fields in records)

    clip_cut = f"CLIP's token limit cut {count('clip_cut')} pairs"
    identical = f"{count('clip_identical')} are identical to CLIP"
    print(f"{clip_cut}, and {identical}; --max-length cut {count('mllm_cut')}")
    print(f"wrote {work.out}" if left else f"{work.out} was finished already")
