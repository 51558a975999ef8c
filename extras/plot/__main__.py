"""Draw the paper's analysis for your own runs and data, and print the numbers behind it.

    python -m extras.plot curves runs/dpo runs/dadpo --out curves.png
    python -m extras.plot sheet --data scored.jsonl --out sheet.png

docs/plots.md says how to read the pictures.
"""

import argparse
import importlib.util
import os
from pathlib import Path

from vlmkit import cli, outputs
from vlmkit.errors import InputError
lazy from extras.plot import (
    accuracy,
    beta_hat,
    canvas,
    changes,
    curves,
    loss,
    rewards,
    scorers,
    sheet,
)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("pictures need matplotlib: pip install matplotlib")

    inputs = [args.data] if "data" in args else []
    overwrite = args.overwrite or canvas.is_our_picture(args.out)
    with outputs.begin_file(args.out, inputs, overwrite), canvas.style():
        canvas.check_suffix(args.out)
        match args.command:
            case "loss":
                figure = loss.draw()
            case "curves":
                figure = curves.draw(args.runs)
            case "rewards":
                figure = rewards.draw(args.runs, args.reward)
            case "changes":
                figure = changes.draw(args.folders, args.base)
            case "accuracy":
                figure = accuracy.draw(args.data, args.by, args.groups)
            case "scorers":
                figure = scorers.draw(args.data)
            case "beta-hat":
                figure = beta_hat.draw(args.data)
            case "sheet":
                figure = sheet.draw(args.data, args.images, args.pairs, args.disagreeing, args.out)
        canvas.save(figure, args.out)
    print(f"wrote {args.out}")


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, meaning: str) -> argparse.ArgumentParser:
        one = commands.add_parser(
            name, help=meaning, description=meaning, formatter_class=cli.HelpFormatter
        )
        one.add_argument("--out", type=Path, required=True, help="a .png, .pdf or .svg file")
        one.add_argument("--overwrite", action="store_true", help="replace any file at --out")
        return one

    def on_scored_file(name: str, meaning: str) -> argparse.ArgumentParser:
        one = command(name, meaning)
        one.add_argument("--data", type=Path, default="scored.jsonl", help="a scored file")
        return one

    command("loss", "Eq. 12: loss and gradient against the margin, at beta_hat 1 and 2")

    add = command("curves", "the loss, margin, accuracy and log-probs of runs").add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="folders of train.py, finished or not")

    add = command("rewards", "Figure 2: held-out reward by quartile of difficulty").add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="folders of train.py --hold-out")
    add("--reward", choices=["margin", "chosen"], default="margin", help="which one to draw")

    add = command("changes", "Figure 1a: what training changed on the benchmarks").add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="evaluations, or folders of them")
    add("--base", type=Path, metavar="DIR", help="default: the model that each run started from")

    add = on_scored_file("accuracy", "Figure 4, Table 9: accuracy by a column").add_argument
    add("--by", required=True, help="a column; `image` groups by the images' folder")
    add("--groups", type=int, choices=range(2, 101), metavar="N", default=12, help="the most shown")

    on_scored_file("scorers", "Figure 5: the two scorers against each other")
    on_scored_file("beta-hat", "beta_hat's distribution, and its relation to length")

    add = on_scored_file("sheet", "the hardest and the easiest pairs, with photos").add_argument
    add("--images", type=os.path.abspath, help="the folder that image paths start from")
    add("--pairs", type=int, choices=range(1, 51), metavar="N", default=5, help="of each kind")
    add("--disagreeing", action="store_true", help="Figure 3: where the two scorers differ most")
    return parser.parse_args(argv)


if __name__ == "__main__":
    cli.run(main)
