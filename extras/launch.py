"""The `dadpo` command: DA-DPO's scripts and extras, installed.

Where a page or a message says `python score.py` or `python -m extras.convert`, type `dadpo score` or `dadpo convert`.
For several ranks: `torchrun --nproc-per-node 8 --no-python dadpo train ...`. `dadpo COMMAND --help` lists its flags.
"""

import argparse
import ast
import importlib
import os
import re
import sys
from importlib.metadata import requires
from pathlib import Path

# The wheel keeps the scripts in a folder of its own, so that it claims no import name such as `train` or `extras`.
ROOT = Path(__file__).resolve().parents[1]


def find_commands() -> dict[str, Path]:
    """Each command's file. Nothing is imported, so the list comes at once and needs no optional library."""
    commands = {name: ROOT / f"{name}.py" for name in ("score", "train", "eval")}
    for path in sorted((ROOT / "extras").iterdir()):
        file = path / "__main__.py" if path.is_dir() else path
        if file.suffix == ".py" and file.exists() and re.search("^if __name__", file.read_text("utf-8"), re.MULTILINE):
            commands[path.stem] = file
    return commands


def summary(file: Path) -> str:
    """The first line of a script's docstring, or of its package's."""
    package = file.with_name("__init__.py")
    source = package if file.stem == "__main__" and package.exists() else file
    return (ast.get_docstring(ast.parse(source.read_text("utf-8"))) or "").partition("\n")[0]


def install_hint(message: str, command: str) -> str:
    """If the message is about a missing optional library, a line that names the extra which brings it."""
    libraries = re.findall(r"(?:pip install|No module named|metadata was found for) '?(\w+)", message)
    declared = re.findall(r'^(\w+).*extra == "(\w+)"$', "\n".join(requires("dadpo") or []), re.MULTILINE)
    extras = [extra for library, extra in declared if library in libraries and extra != "test"]
    return f"\nThe extra for it: pip install 'dadpo[{command if command in extras else extras[0]}]'" if extras else ""


def main() -> None:
    commands = find_commands()
    listing = "commands:\n" + "\n".join(f"  {name:11} {summary(file)}" for name, file in commands.items())
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("dadpo", description=__doc__, epilog=listing, formatter_class=layout)
    parser.add_argument("command", choices=commands, metavar="COMMAND")
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    sys.argv[:2] = [f"dadpo {command}"]

    # Our `train` must come before a user's own: here, in data workers, which inherit sys.path, and in a `python -m`
    # that an extra starts, which would otherwise look in the working directory first.
    sys.path.insert(0, str(ROOT))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        module = importlib.import_module(".".join(commands[command].relative_to(ROOT).with_suffix("").parts))
        importlib.import_module("score").run(module.main)
    except (ModuleNotFoundError, SystemExit) as error:
        if hint := install_hint(str(error), command):
            sys.exit(f"error: {str(error).removeprefix('error: ')}{hint}")
        raise
