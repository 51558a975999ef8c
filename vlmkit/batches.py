"""Grouping work by image, dealing it out to ranks, and preparing it while the model runs."""

import multiprocessing
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch.utils.data import DataLoader, Dataset

from vlmkit.errors import InputError

MAX_ROW_CHARACTERS = 16_000  # a row's mask grows with the square of its length
TEMPLATE_CHARACTERS = 20  # what a chat template adds to even the shortest text
# A forked worker has the libraries already. Any other spends seconds on importing them.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class HasImage(Protocol):
    """A pair or a question."""

    @property
    def image(self) -> str: ...

    @property
    def texts(self) -> set[str]: ...


def chunks[Job](values: Sequence[Job], size: int) -> list[list[Job]]:
    return [list(values[start : start + size]) for start in range(0, len(values), size)]


def characters(texts: Iterable[str]) -> int:
    return sum(len(text) + TEMPLATE_CHARACTERS for text in texts)


def row_size(row: Sequence[HasImage]) -> int:
    """The characters of its distinct texts, since equal texts share their tokens."""
    return characters(set().union(*[item.texts for item in row]))


def by_image[Item: HasImage](items: Iterable[Item]) -> dict[str, list[Item]]:
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(item.image, []).append(item)
    return groups


def group_into_rows[Item: HasImage](
    items: Iterable[Item], max_items: int | None = None
) -> list[list[Item]]:
    """The items that will share a row. Longest first, so that neighbours need little padding."""
    groups = by_image(items)
    rows: list[list[Item]] = []
    for image in sorted(groups):
        row: list[Item] = []
        texts: set[str] = set()
        size = 0
        for item in groups[image]:
            if size > MAX_ROW_CHARACTERS or len(row) == max_items:
                rows.append(row)
                row, texts, size = [], set(), 0
            row.append(item)
            size += characters(item.texts - texts)
            texts |= item.texts
        rows.append(row)
    return sorted(rows, key=row_size, reverse=True)


def deal_rows[Item: HasImage](rows: list[list[Item]], world_size: int) -> list[list[list[Item]]]:
    """Each rank's rows, such that all ranks have about the same work."""
    # A rank that would sit idle takes half of the fullest row, and encodes that image too.
    rows = list(rows)
    while len(rows) % world_size and max(map(len, rows)) > 1:
        fullest = max(rows, key=len)
        rows.remove(fullest)
        half = len(fullest) // 2
        rows += [fullest[:half], fullest[half:]]
    rows.sort(key=row_size, reverse=True)

    # Ranks take turns as 0, 1, 1, 0, ...: the one that got the longer row gets the shorter next.
    turns = [*range(world_size), *reversed(range(world_size))]
    hands: list[list[list[Item]]] = [[] for _ in range(world_size)]
    for number, row in enumerate(rows):
        hands[turns[number % len(turns)]].append(row)
    return hands


# ---- Data workers ----


class ByValue:
    """Reaches the main process as the value itself, through a pipe.

    PyTorch would send tensors through shared memory, and hang where there is too little of it, as
    in a Docker container.
    """

    def __init__(self, value: object) -> None:
        self.pickled = pickle.dumps(value)

    def __reduce__(self) -> tuple:
        return pickle.loads, (self.pickled,)


class Apply[Job](Dataset):
    """Workers get jobs from the sampler in place of indices, so they never hold the whole data."""

    def __init__(self, function: Callable[[Job], object]) -> None:
        self.function = function

    def __getitem__(self, job: Job) -> ByValue:
        try:
            return ByValue(self.function(job))
        except InputError as error:
            return ByValue(error)  # raised here, it would come back wrapped in a traceback


def end_with_parent(_worker_number: int) -> None:
    """A killed job's worker would wait for ever to send its last result down the pipe."""

    def wait_and_exit() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def prefetch[Job, Prepared](
    function: Callable[[Job], Prepared],
    jobs: Iterable[Job],
    workers: int,
    start: str = START_METHOD,
) -> Iterator[Prepared]:
    """function(job) for each job, in order. `start` is the workers' multiprocessing method."""
    if workers == 0:
        yield from map(function, jobs)
        return
    loader = DataLoader(
        Apply(function),
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        multiprocessing_context=start,
        worker_init_fn=end_with_parent,
        pin_memory=torch.cuda.is_available(),
    )
    for prepared in loader:
        if isinstance(prepared, InputError):
            raise prepared
        yield prepared
