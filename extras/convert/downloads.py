"""Finding a download's files, and reading their records."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from extras.convert.records import Source, take
from vlmkit import files, pairs
from vlmkit.errors import InputError
from vlmkit.files import Record

SUFFIXES = (".json", ".jsonl", ".parquet")
NOT_DATA = (".", "dataset_info", "image_data.json")  # how the names of other files start
KEYED_BY_ID = ("ha-dpo", "sugarcrepe")  # their .json may be one object, with a record for each key
PARQUET_BATCH_ROWS = 64


def is_our_output(path: Path) -> bool:
    """Whether this command or score.py wrote it, under whatever name."""
    with open(path, "rb") as file:
        first_line = file.readline(4 * pairs.MAX_TEXT_BYTES)
    try:
        record = files.as_object(json.loads(first_line))
    except ValueError, RecursionError:
        return False
    return "converted_from" in record or pairs.is_scored(record)


def list_files(data: Path) -> list[Path]:
    if not data.is_dir():
        return [data]
    shards = []
    for path in sorted(data.iterdir()):
        if path.suffix.lower() not in SUFFIXES or path.name.startswith(NOT_DATA):
            continue
        if is_our_output(path):
            print(f"passed over {path}: it is an earlier output")
        else:
            shards.append(path)
    if not shards:
        advice = "name the folder that has the shards"
        raise InputError(f"{data} holds no .json, .jsonl or .parquet file to convert; {advice}")
    return shards


def read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: expected one JSON object or array: {error}") from error


def read_parquet(path: Path) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"{path}: reading Parquet needs pyarrow: pip install pyarrow") from error

    # An open file, since pyarrow would fetch a path that looks like an address. A buffer, since one
    # row group can hold gigabytes of images.
    with open(path, "rb") as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            number = 0
            for batch in table.iter_batches(PARQUET_BATCH_ROWS):
                for record in batch.to_pylist():
                    number += 1
                    yield f"{path}, row {number}", record
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            cause = "cannot read it as Parquet; is the download complete?"
            raise InputError(f"{path}: {cause} {error}") from error


def read_records(layout: str, path: Path) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from read_parquet(path)
        return
    if pairs.is_sheet(path):
        columns = ", ".join(pairs.FIELDS)
        raise InputError(f"{path}: score.py reads a sheet itself, if it has the columns {columns}")

    by_id = read_json(path) if layout in KEYED_BY_ID and suffix == ".json" else None
    if not isinstance(by_id, dict):
        yield from files.read_records(path)
        return
    for key, record in by_id.items():
        if not isinstance(record, dict):
            raise InputError(f"{path}, key {key}: expected an object, found {record!r:.60}")
        yield f"{path}, key {key}", {"id": key} | record


# ---- Two layouts keep part of their meaning in a second file ----


def visual_genome_paths(index: Path) -> dict[str, str]:
    paths = {}
    for where, record in files.read_records(index):
        try:
            image_id = str(take(record, "image_id", int, str))
            paths[image_id] = "/".join(take(record, "url", str).split("/")[-2:])
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
    return paths


def dataset_info_entry(file: Path) -> dict:
    """LLaMA-Factory's description of the file, or of its folder of shards. A ranking set wins."""
    file = Path(os.path.abspath(file))
    found: dict = {}
    for folder in file.parents[:2]:
        index = folder / "dataset_info.json"
        if not index.is_file():
            continue
        for entry in files.read_json(index).values():
            name = entry.get("file_name") if isinstance(entry, dict) else None
            describes_file = isinstance(name, str) and folder / name in (file, file.parent)
            if describes_file and not found.get("ranking"):
                found = entry
    return found


def read_source(layout: str, file: Path, images: Path) -> Source:
    if layout == "ha-dpo" and (images / "image_data.json").is_file():
        return Source(file, images, image_paths=visual_genome_paths(images / "image_data.json"))
    if layout == "llama-factory":
        return Source(file, images, dataset_info=dataset_info_entry(file))
    return Source(file, images)
