"""Draw the paper's analysis for your own runs and data, and print the numbers behind each picture.

    python -m extras.plot rewards runs/dpo-* runs/dadpo-* --out rewards.png
    python -m extras.plot sheet --data scored.jsonl --out sheet.png

docs/plots.md says how to read them.
"""

import argparse
import importlib
import importlib.util
import os
from pathlib import Path

import score


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m extras.plot", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, meaning: str, scored: bool = True) -> argparse.ArgumentParser:
        one = commands.add_parser(name, help=meaning, description=meaning)
        if scored:
            one.add_argument("--data", type=Path, default="scored.jsonl", help="a scored file (%(default)s)")
        one.add_argument("--out", type=Path, required=True, help="a .png, .pdf or .svg file")
        return one

    add("loss", "Eq. 12: loss and gradient against the margin, at beta_hat 1 and 2", scored=False)
    rewards = add("rewards", "Figure 2: held-out reward by quartile, and the area under the gap", scored=False)
    rewards.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="folders of train.py --hold-out")
    rewards.add_argument("--reward", choices=["margin", "chosen"], default="margin", help="default: %(default)s")
    accuracy = add("accuracy", "Figure 4, Table 9: each scorer's accuracy by a column")
    accuracy.add_argument("--by", required=True, help="a column; `image` groups by the images' folder")
    accuracy.add_argument("--groups", type=int, choices=range(2, 101), metavar="N", default=12, help="at most (12)")
    add("scorers", "Figure 5: the two scorers against each other")
    add("beta-hat", "beta_hat's distribution, and its relation to the responses' difference in length")
    sheet = add("sheet", "the hardest and the easiest pairs, with their photos and texts")
    sheet.add_argument("--images", type=os.path.abspath, help="the folder that image paths start from")
    sheet.add_argument("--pairs", type=int, choices=range(1, 51), metavar="N", default=5, help="of each kind (5)")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if importlib.util.find_spec("matplotlib") is None:
        raise score.InputError("pictures need matplotlib: pip install matplotlib")
    from extras.plot import canvas

    canvas.check_picture(args.out, [args.data] if "data" in args else [])
    command = importlib.import_module(f"extras.plot.{args.command.replace('-', '_')}")
    with canvas.style():
        canvas.save(command.draw(args), args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    score.run(main)
