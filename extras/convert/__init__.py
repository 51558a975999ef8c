"""Turn preference data, as it was published, into the pair file that score.py reads.

    python -m extras.convert bpo --data bpo_instruct.json --images DIR --out pairs.jsonl
    python -m extras.convert rlaif-v --data FOLDER_OF_SHARDS --out pairs.jsonl

docs/data.md says what each layout needs and what is left out of it.
"""

import argparse
import hashlib
import io
import json
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm import tqdm

import score
from extras.convert.layouts import FORMATS, MARKER, LeftOut, Source, take
from score import InputError

# ---- Reading ----


def list_files(data: Path, out: Path) -> list[Path]:
    if not data.is_dir():
        return [data]
    files = [
        file
        for file in sorted(data.iterdir())
        if file.suffix.lower() in (".json", ".jsonl", ".parquet")
        and not file.name.startswith((".", "dataset_info", "image_data.json"))
        and file.resolve() != out.resolve()
    ]
    if not files:
        raise InputError(f"{data} holds no .json, .jsonl or .parquet file; name the folder that has the shards")
    return files


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: expected one JSON object or array: {error}") from error


def read_parquet(path: Path) -> Iterator[tuple[str, dict]]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"{path}: reading Parquet needs pyarrow: pip install pyarrow") from error

    # An open file, since pyarrow would fetch a path that looks like an address. A buffer, since one row group can
    # hold gigabytes of images.
    with open(path, "rb") as file:
        try:
            batches = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(64)
            for i, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield f"{path}, row {i}", row
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{path}: cannot read it as Parquet; is the download complete? {error}") from error


def read_rows(layout: str, path: Path) -> Iterator[tuple[str, dict]]:
    """(where it is, the row) for each row of a file."""
    if path.suffix.lower() == ".parquet":
        yield from read_parquet(path)
    elif (
        layout in ("ha-dpo", "sugarcrepe")
        and path.suffix.lower() == ".json"
        and isinstance(rows := read_json(path), dict)
    ):
        for key, row in rows.items():
            if not isinstance(row, dict):
                raise InputError(f"{path}, key {key}: expected an object, found {row!r:.60}")
            yield f"{path}, key {key}", {"id": key} | row
    else:
        yield from score.read_records(path)


def read_source(layout: str, file: Path, images: Path) -> Source:
    """Two layouts keep part of their meaning in a second file."""
    info: dict = {}
    if layout == "ha-dpo" and (images / "image_data.json").is_file():
        for where, row in score.read_records(images / "image_data.json"):
            try:
                info[str(take(row, "image_id", int, str))] = "/".join(take(row, "url", str).split("/")[-2:])
            except InputError as error:
                raise InputError(f"{where}: {error}") from error
    if layout == "llama-factory":
        path = Path(os.path.abspath(file))
        for index in filter(Path.is_file, (folder / "dataset_info.json" for folder in path.parents[:2])):
            try:  # an entry names a file or a folder of shards
                for entry in read_json(index).values():
                    name = entry.get("file_name") if isinstance(entry, dict) else None
                    if name and index.parent / name in (path, path.parent):
                        info = info if info.get("ranking") else entry
            except (AttributeError, TypeError) as error:
                raise InputError(f"{index}: expected an object that describes each data set") from error
    return Source(file, images, info)


# ---- One row ----


def save_image(content: bytes, folder: Path) -> Path:
    """Named by content: an image is written once however many rows hold it, and no name in the data is trusted."""
    try:
        kind = Image.open(io.BytesIO(content)).format or ""  # reads only the header
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise LeftOut("the embedded image is unreadable") from error
    path = folder / f"{hashlib.sha256(content).hexdigest()[:32]}.{kind.lower()}"
    if not path.exists():
        score.write_whole(path, [content])
    return path


def plain_prompt(turns: list[dict]) -> str | list[dict]:
    """The shortest form that means the same to score.py: no marker where it is the default, a string for one turn."""
    score.chat_messages(turns)  # refuses roles out of order, and a second marker
    first = next(turn for turn in turns if turn["role"] == "user")
    first["content"] = first["content"].strip().removeprefix(MARKER).lstrip()
    return turns if len(turns) > 1 else first["content"]


def convert_row(layout: str, row: dict, source: Source, folder: Path) -> list[dict]:
    """A row's pairs, some perhaps with a `left_out`. `image` is a Path if it was embedded and is now in `folder`."""
    image, turns, pairs = FORMATS[layout](row, source)
    prompt = plain_prompt(turns)
    for pair in pairs:
        # In SugarCrepe only true captions end in a space, and DPO would learn that.
        pair |= {side: pair[side].strip() for side in ("chosen", "rejected")}
        if not (pair["chosen"] and pair["rejected"]):
            pair.setdefault("left_out", "an empty answer")
        elif pair["chosen"] == pair["rejected"]:
            pair.setdefault("left_out", "identical answers")
    if all("left_out" in pair for pair in pairs):
        return pairs
    own = {"image": save_image(image, folder) if isinstance(image, bytes) else image, "prompt": prompt}
    others = {key: value for key, value in row.items() if isinstance(value, str | int | float) and key not in own}
    return [own | others | pair for pair in pairs]


# ---- The command ----


def check_out(out: Path, inputs: list[Path], overwrite: bool) -> None:
    if out.is_dir() or out.resolve() in [path.resolve() for path in inputs]:
        raise InputError(f"--out {out} must be a file, and not one that is read")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists; choose another --out, or --overwrite")


def describe_missing(pairs: list[dict], images: Path) -> str:
    """By folder, since BPO's images are seven downloads."""
    counts = Counter(pair["image"] for pair in pairs)
    folders: Counter[str] = Counter()
    for image, count in counts.items():
        if not os.path.isfile(images / image):
            folders[os.path.dirname(images / image)] += count
    if not folders:
        return ""
    lines = [f"{count:>9}  in {folder}\n" for folder, count in folders.most_common(10)]
    advice = "Add the files, or give score.py the right --images, or --skip-bad-rows to go on without them.\n"
    return f"{folders.total()} of the pairs name an image that is not there:\n{''.join(lines)}{advice}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m extras.convert", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("format", choices=FORMATS, metavar="FORMAT", help=", ".join(FORMATS))
    add("--data", type=Path, nargs="+", required=True, help="JSON, JSON Lines or Parquet files, or folders of them")
    add("--images", type=Path, help="the folder that image paths start from; default: that of the first --data")
    add("--out", type=Path, default="pairs.jsonl", help="default: %(default)s")
    add("--overwrite", action="store_true", help="replace what another run left at --out")
    args = parser.parse_args(argv)
    files = [file for data in args.data for file in list_files(data, args.out)]
    check_out(args.out, files, args.overwrite)
    images = Path(os.path.abspath(args.images or files[0].parent))
    folder = Path(os.path.abspath(f"{args.out}.images"))

    pairs: list[dict] = []
    left_out: list[tuple[str, str, str]] = []  # where, "row" or "pair", why
    for file in files:
        source, rows = read_source(args.format, file, images), 0
        for where, row in tqdm(read_rows(args.format, file), file.name, unit=" rows", delay=2, leave=False):
            rows += 1
            try:
                converted = convert_row(args.format, row, source, folder)
            except LeftOut as reason:
                left_out.append((where, "row", str(reason)))
                continue
            except InputError as error:
                raise InputError(f"{where}: {error} (read as {args.format})") from error
            for pair in converted:
                if "left_out" not in pair:
                    pairs.append(pair | {"converted_from": file.name + where.removeprefix(str(file))})
                elif "chosen_index" in pair:
                    which = "answers {} and {}".format(*sorted([pair["chosen_index"], pair["rejected_index"]]))
                    left_out.append((f"{where}, {which}", "pair", pair["left_out"]))
                else:
                    left_out.append((where, "row", pair["left_out"]))
        print(f"read {rows} row(s) from {file}")

    counts = Counter((unit, reason) for _, unit, reason in left_out)
    summary = "".join(f"left out {count} {unit}(s): {reason}\n" for (unit, reason), count in counts.most_common())
    if not pairs:
        raise InputError(f"no pairs, so nothing was written; is the layout {args.format}?\n{summary}".strip())
    embedded = [pair for pair in pairs if isinstance(pair["image"], Path)]
    portable = len(embedded) == len(pairs)  # the file and its images can then move together
    images = folder.parent if portable else images
    for pair in embedded:
        pair["image"] = str(pair["image"].relative_to(images) if portable else pair["image"])

    listing = Path(f"{args.out}.left-out.txt")
    listing.unlink(missing_ok=True)
    if left_out:
        score.write_whole(listing, (f"{where}: {reason}\n" for where, _, reason in left_out))
    score.write_whole(args.out, (json.dumps(pair) + "\n" for pair in pairs))
    print(f"{summary}they are listed in {listing}" if left_out else "left out nothing")
    if embedded:
        print(f"wrote {len({pair['image'] for pair in embedded})} image(s) to {folder}")
    print(f"wrote {len(pairs)} pair(s) to {args.out}")
    command = shlex.join(["python", "score.py", "--data", str(args.out), "--images", str(images)])
    print(f"{describe_missing(pairs, images)}next: {command}")
