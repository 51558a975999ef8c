"""Results that are kept as they come, so that a stopped command resumes.

Each result stands under a key that the caller makes from the content that it came from. So a
repeated item is computed once, and a changed one again.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from vlmkit import batches, files, outputs, ranks
from vlmkit.batches import HasImage
from vlmkit.errors import InputError


class Job(NamedTuple):
    """What goes into one forward pass."""

    rows: list[list]  # of items
    keys: list[str]  # of those items, row after row


class Journal(NamedTuple):
    folder: Path  # held by `outputs.begin`
    path: Path  # this rank's file in it
    keys: list[str]  # of all items
    jobs: list[Job]  # what this rank has left to do
    done_already: int
    start_time: float


def read(paths: Iterable[Path]) -> dict[str, dict]:
    results: dict[str, dict] = {}
    for path in sorted(paths):
        for line in files.read_appended(path):
            results |= line
    return results


def read_folder(folder: Path) -> dict[str, dict]:
    paths = []
    for name in outputs.owned(folder):
        if re.fullmatch(r"journal-.*\.jsonl", name):
            paths.append(folder / name)
    return read(paths)


def begin(
    folder: Path,
    items: Sequence[HasImage],
    keys: list[str],
    rows_per_job: int,
    max_items_per_row: int | None = None,
) -> Journal:
    """Find what is left, and deal it out. A result that is an "error" gets another try."""
    done = set()
    for key, result in read_folder(folder).items():
        if "error" not in result:
            done.add(key)
    item_of = dict(zip(keys, items))
    key_of = {id(item): key for key, item in item_of.items()}

    # Batches are formed from all items, so that a resumed run rounds as an unbroken one does.
    rows = batches.group_into_rows(item_of.values(), max_items_per_row)
    jobs = []
    for batch in batches.chunks(rows, rows_per_job)[ranks.rank() :: ranks.world_size()]:
        job = Job(rows=[], keys=[])
        for row in batch:
            left = []
            for item in row:
                key = key_of[id(item)]
                if key not in done:
                    left.append(item)
                    job.keys.append(key)
            if left:
                job.rows.append(left)
        if job.keys:
            jobs.append(job)

    name = f"journal-{time.time_ns()}-{ranks.rank()}.jsonl"
    names = ranks.gather(name)
    if ranks.rank() == 0:
        outputs.reserve(folder, names)
    ranks.barrier()
    done_already = sum(key in done for key in keys)
    return Journal(folder, folder / name, keys, jobs, done_already, time.perf_counter())


def each_job[Prepared](
    journal: Journal, prepare: Callable[[Job], Prepared], workers: int
) -> Iterator[Prepared]:
    """prepare(job) for each job that is left, with a progress bar."""
    total = sum(len(job.keys) for job in journal.jobs)
    with tqdm(total=total, unit="row", disable=ranks.rank() > 0) as progress:
        for job, prepared in zip(journal.jobs, batches.prefetch(prepare, journal.jobs, workers)):
            yield prepared
            progress.update(len(job.keys))


def record(journal: Journal, results: dict[str, dict]) -> None:
    files.append_line(journal.path, results)


def collect(journal: Journal) -> list[dict]:
    """Wait for all ranks. Rank 0 gets each item's result, and the others get nothing."""
    ranks.barrier()
    if ranks.rank() > 0:
        return []
    seconds = time.perf_counter() - journal.start_time
    fresh = len(journal.keys) - journal.done_already
    speed = f"{fresh} rows in {seconds:.3f} s, {fresh / seconds:.2f} a second"
    ranks.print0(f"{speed}; {journal.done_already} were done already")

    results = read_folder(journal.folder)
    if not results.keys() >= set(journal.keys):
        remedy = "--out must be on a disk that all nodes share"
        raise InputError(f"some ranks' results are not in {journal.folder}; {remedy}")
    return [results[key] for key in journal.keys]
