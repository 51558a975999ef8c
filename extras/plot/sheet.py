"""A contact sheet of the pairs at both ends of a ranking, to check a data set before training."""

from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure, SubFigure
from PIL import Image
from torch import Tensor

import dadpo
from extras.plot.canvas import BLUE, GREY, RED
from extras.plot.stats import read_beta_hat
from extras.plot.text import shorten, wrap
from vlmkit import files, outputs, pairs, scored
from vlmkit.chat import chat_messages
from vlmkit.errors import InputError
from vlmkit.files import Record
from vlmkit.images import load_image
from vlmkit.pairs import Pair

WIDTH, LINES = 58, 4  # of a response
TITLE_INCHES, PAIR_INCHES = 0.6, 2.05


def read_photo(pair: Pair, scored_hash: str | None) -> Image.Image:
    try:
        photo, photo_hash = load_image(pair.image)
    except InputError as error:
        raise InputError(f"{pair.where}: {error}") from error
    if scored_hash not in (None, photo_hash):
        cause = f"{pair.image} is not the photo that was scored"
        raise InputError(f"{pair.where}: {cause}; give the right --images, or run score.py again")
    photo.thumbnail((480, 480))
    return photo


def heading(record: Record, beta_hat: float) -> str:
    where, fields = record
    _, _, line = where.rpartition(", ")
    parts = [line, f"beta_hat {beta_hat:.3f}"]
    for scorer, key in zip(("CLIP", "VLM"), scored.GAPS):
        if files.is_number(fields.get(key)):
            parts.append(f"{scorer} gap {fields[key]:+.3g}")
    return "   ".join(parts)


def question(pair: Pair) -> str:
    """The last turn, which the responses answer."""
    *earlier, last = chat_messages(pair.prompt)
    text = " ".join(part.get("text", "") for part in last["content"])
    return f"[after {len(earlier)} messages] {text}" if earlier else text


def from_first_difference(chosen: str, rejected: str) -> tuple[str, str]:
    """A rejected response is often an edit of the chosen one: their starts would look alike."""
    agreed = 0  # the characters that both start with
    for in_chosen, in_rejected in zip(chosen, rejected):
        if in_chosen != in_rejected:
            break
        agreed += 1

    is_cut = any(wrap(text, WIDTH, LINES).endswith("…") for text in (chosen, rejected))
    if agreed <= WIDTH or not is_cut:
        return chosen, rejected
    space = chosen.find(" ", agreed - 40, agreed - 20)
    start = space + 1 if space >= 0 else agreed - 40
    return "…" + chosen[start:], "…" + rejected[start:]


def draw_pair(cell: SubFigure, title: str, pair: Pair, photo: Image.Image) -> None:
    picture = cell.add_axes((0.01, 0.05, 0.27, 0.9))
    picture.imshow(photo)
    picture.set_anchor("N")
    picture.axis("off")

    words = cell.add_axes((0.295, 0.02, 0.7, 0.93))
    words.axis("off")
    words.set_ylim(2 * LINES + 4.2, 0)  # in lines of text
    words.text(0, 0, title, va="top", fontsize=9, fontweight="bold", clip_on=True)
    chosen, rejected = from_first_difference(pair.chosen, pair.rejected)
    line = 1.3
    for name, text, colour in (
        ("prompt", wrap(question(pair), WIDTH, 2), GREY),
        ("chosen", wrap(chosen, WIDTH, LINES), BLUE),
        ("rejected", wrap(rejected, WIDTH, LINES), RED),
    ):
        words.text(0, line, name, va="top", fontsize=9, color=colour)
        words.text(0.125, line, text, va="top", fontsize=9, clip_on=True)
        line += text.count("\n") + 1.3


class Ranking(NamedTuple):
    values: Tensor  # (N,)
    meaning: str
    ends: tuple[str, str]  # what to call the lowest, and the highest


def by_beta_hat(beta_hat: Tensor, source: str) -> Ranking:
    return Ranking(beta_hat, f"beta_hat ({source})", ("Hardest", "Easiest"))


def by_disagreement(records: list[Record]) -> Ranking:
    """Figure 3: pairs that are easy for one scorer, and hard for the other."""
    clip_ease, vlm_ease = dadpo.gaussian_normalize(scored.columns(records, *scored.GAPS))
    ends = "Easier for the VLM", "Easier for CLIP"
    return Ranking(clip_ease - vlm_ease, "CLIP's ease minus the VLM's", ends)


def draw(data: Path, images: str | None, most_pairs: int, disagreeing: bool, out: Path) -> Figure:
    records = scored.read(data)
    beta_hat, source = read_beta_hat(records)
    ranking = by_disagreement(records) if disagreeing else by_beta_hat(beta_hat, source)
    meaning = ranking.meaning
    if ranking.values.min() == ranking.values.max():
        meaning += "; all are equal, so the order is the file's"
    print(f"{len(records)} pairs, by {meaning}")

    lowest_first = ranking.values.argsort(stable=True).tolist()
    count = min(most_pairs, (len(records) + 1) // 2)
    lowest, others = lowest_first[:count], lowest_first[count:]
    highest = list(reversed(others))[:count]

    figure = Figure(figsize=(14, TITLE_INCHES + PAIR_INCHES * count))
    figure.set_layout_engine("none")  # every pair has a cell of one size, whatever its text
    grid = figure.add_gridspec(count + 1, 2, height_ratios=[TITLE_INCHES] + [PAIR_INCHES] * count)
    for column, (name, places) in enumerate(zip(ranking.ends, [lowest, highest])):
        top = figure.add_subfigure(grid[0, column])
        top.text(0.01, 0.5, f"{name}, of {len(records):,} pairs", fontsize=13, fontweight="bold")
        top.text(0.01, 0.2, f"by {meaning}", color=GREY)

        for row, place in enumerate(places, start=1):
            where, fields = records[place]
            scoring = scored.scoring_of(fields)
            folder = images or scoring.get("images") or pairs.folder_of(data)
            pair = pairs.read_pair(where, fields, folder)
            outputs.check_file(out, [Path(pair.image)], overwrite=True)
            photo = read_photo(pair, fields.get("image_hash") if scoring else None)

            title = heading(records[place], beta_hat[place].item())
            print(f"{name}   {title}   {shorten(fields['image'], 80)}")
            draw_pair(figure.add_subfigure(grid[row, column]), title, pair, photo)
    return figure
