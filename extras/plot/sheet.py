"""A contact sheet of the hardest and the easiest pairs, to check a data set before paying for training."""

import argparse
import os
from pathlib import Path

from matplotlib.figure import Figure, SubFigure
from PIL import Image

import score
from extras.convert import check_out
from extras.plot.canvas import BLUE, GREY, RED
from extras.plot.held_out import is_number
from extras.plot.scored import read_beta_hat, read_rows
from extras.plot.text import shorten, wrap
from score import InputError

WIDTH, LINES = 58, 4  # of a response


def read_shown(record: tuple[str, dict], args: argparse.Namespace) -> tuple[score.Pair, Image.Image]:
    where, row = record
    folder = args.images or (row.get("scoring") or {}).get("images") or os.path.dirname(args.data)
    pair = score.read_pair(where, row, folder)
    check_out(args.out, [Path(pair.image)], overwrite=True)
    try:
        photo, _ = score.load_image(pair.image)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    photo.thumbnail((480, 480))
    return pair, photo


def question(pair: score.Pair) -> str:
    """The last turn, which the responses answer."""
    *earlier, last = score.chat_messages(pair.prompt)
    return f"[after {len(earlier)} messages] " * bool(earlier) + " ".join(p.get("text", "") for p in last["content"])


def from_first_difference(chosen: str, rejected: str) -> tuple[str, str]:
    """Many rejected responses are edits of the chosen one, and would look the same if both were cut at the end."""
    agreed = len(os.path.commonprefix([chosen, rejected]))
    if agreed <= WIDTH or not any(wrap(text, WIDTH, LINES).endswith("…") for text in (chosen, rejected)):
        return chosen, rejected
    start = max(chosen.find(" ", agreed - 40, agreed - 20) + 1, agreed - 40)  # at a word, if there is one
    return "…" + chosen[start:], "…" + rejected[start:]


def draw_pair(cell: SubFigure, heading: str, pair: score.Pair, photo: Image.Image) -> None:
    picture, words = cell.add_axes((0.01, 0.05, 0.27, 0.9)), cell.add_axes((0.295, 0.02, 0.7, 0.93))
    picture.imshow(photo)
    picture.set_anchor("N")
    picture.axis("off")
    words.axis("off")
    words.set_ylim(2 * LINES + 4.2, 0)  # in lines of text
    words.text(0, 0, heading, va="top", fontsize=9, fontweight="bold", clip_on=True)
    chosen, rejected = from_first_difference(pair.chosen, pair.rejected)
    parts = [("prompt", question(pair), 2, GREY), ("chosen", chosen, LINES, BLUE), ("rejected", rejected, LINES, RED)]
    line = 1.3
    for name, text, lines, colour in parts:
        wrapped = wrap(text, WIDTH, lines)
        words.text(0, line, name, va="top", fontsize=9, color=colour)
        words.text(0.125, line, wrapped, va="top", fontsize=9, clip_on=True)
        line += wrapped.count("\n") + 1.3


def draw(args: argparse.Namespace) -> Figure:
    records = read_rows(args.data)
    beta_hat, source = read_beta_hat(records)
    order = beta_hat.argsort(stable=True).tolist()
    count = min(args.pairs, (len(order) + 1) // 2)
    sides = {"Hardest": order[:count], "Easiest": order[count:][::-1][:count]}
    shown = {i: read_shown(records[i], args) for side in sides.values() for i in side}
    if beta_hat.min() == beta_hat.max():
        source += "; all are equal, so the order is the file's"
    print(f"{len(records)} pairs; beta_hat: {source}")

    figure = Figure(figsize=(14, 0.6 + 2.05 * count))
    figure.set_layout_engine("none")  # every pair has a cell of one size, whatever its text
    grid = figure.add_gridspec(count + 1, 2, height_ratios=[0.6] + [2.05] * count)
    for column, (name, side) in enumerate(sides.items()):
        top = figure.add_subfigure(grid[0, column])
        top.text(0.01, 0.5, f"{name} of {len(records):,} pairs", fontsize=13, fontweight="bold")
        top.text(0.01, 0.2, f"by beta_hat ({source})", color=GREY)
        for place, i in enumerate(side, start=1):
            (where, row), (pair, photo) = records[i], shown[i]
            gaps = {"CLIP": row.get("clip_gap"), "VLM": row.get("mllm_gap")}
            numbers = [f"{scorer} gap {gap:+.3g}" for scorer, gap in gaps.items() if is_number(gap)]
            heading = "   ".join([where.rpartition(", ")[2], f"beta_hat {beta_hat[i]:.3f}", *numbers])
            print(f"{name.lower()}   {heading}   {shorten(row['image'], 80)}")
            draw_pair(figure.add_subfigure(grid[place, column]), heading, pair, photo)
    return figure
