"""Finding the files and the images in a benchmark's download."""

import base64
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import score
from score import InputError, field


def find_file(data: Path, *patterns: str) -> Path:
    """`data` itself if it is a file, or else the one file in it that the first fitting pattern matches."""
    if data.is_file():
        return data
    found = next((paths for pattern in patterns if (paths := sorted(data.glob(pattern)))), [])
    if not found:
        raise InputError(f"{data} has no {' or '.join(patterns)}")
    if len(found) > 1:
        raise InputError(f"{data} has both {found[0].name} and {found[1].name}; give one file as --data")
    return found[0]


def listed(path: Path, content: dict, key: str) -> Iterator[tuple[str, Any]]:
    """(file and row, the row) for each entry of the array that a JSON file keeps under `key`."""
    return ((f"{path}, row {i}", row) for i, row in enumerate(field(path, content, key, kind=list), start=1))


def own_images(name: str) -> Callable[[Namespace], Any]:
    """For Benchmark.images: --images, or else the download's folder of this name."""
    return lambda args: args.images or (args.data.parent if args.data.is_file() else args.data) / name


def embedded_name(where: str, row: dict) -> str | None:
    """A file name for a row's base64 image. It follows the content, so a changed image is never taken for the old."""
    return score.fingerprint(field(where, row, "image")) if row.get("image") else None


def unpack_images(args: Namespace, rows: Iterable[tuple[str, dict]]) -> Any:
    """For Benchmark.images: write the rows' embedded images into --out, where every rank can load them."""
    folder = args.images
    for where, row in rows:
        if name := embedded_name(where, row):
            folder = args.out / "embedded-images"
            try:
                image = base64.b64decode("".join(row["image"].split()), validate=True)
            except ValueError as error:
                raise InputError(f"{where}: 'image' is not base64: {error}") from error
            if score.rank_and_world()[0] == 0 and not (folder / name).exists():
                score.write_whole(folder / name, [image])
    score.barrier()
    return folder
