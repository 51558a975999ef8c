"""The command line; the package's docstring is its help."""

import argparse

import score
from extras import blind
from extras.blind import align, answer, people, report

COMMANDS = {"people": people, "answer": answer, "align": align, "report": report}


def main(argv: list[str] | None = None) -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=blind.__doc__, formatter_class=layout)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        about: dict = {"help": str(module.__doc__).partition("\n")[0], "description": module.__doc__}
        commands.add_parser(name, parents=[module.flags()], add_help=False, formatter_class=layout, **about)
    args = parser.parse_args(argv)
    if args.command != "answer" and score.rank_and_world()[1] > 1:
        parser.error(f"{args.command} runs in one process; start it with python, not torchrun")
    COMMANDS[args.command].main(args)


if __name__ == "__main__":
    score.run(main)
