"""Who may import whom."""

import ast
import subprocess
import sys

import pytest
from helpers import ROOT

from extras import launch

SCRIPTS = ["dadpo", "score", "train", "eval"]
REQUIRED = {"torch", "transformers", "open_clip", "numpy", "safetensors", "tqdm", "PIL"}
WITH_TORCH = {"filelock", "jinja2"}  # which it requires
OURS = {*SCRIPTS, "vlmkit", "extras"}
SHARED_EXTRAS = {"common", "synthetic"}  # neither is a command


def imports(path, eager_only=False):
    """The full name of each thing that a file imports."""
    tree = ast.parse(path.read_text("utf-8"))
    eager = [node for node in tree.body if not getattr(node, "is_lazy", False)]
    names = set()
    for node in eager if eager_only else ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def packages(path, eager_only=False):
    found = {name.partition(".")[0] for name in imports(path, eager_only)}
    return found - sys.stdlib_module_names


def test_the_four_scripts_are_the_only_python_files_at_the_top():
    assert {path.stem for path in ROOT.glob("*.py")} == set(SCRIPTS)


@pytest.mark.parametrize("file", ["dadpo.py", "vlmkit/shared_row.py"])
def test_the_files_to_copy_need_only_torch(file):
    assert packages(ROOT / file) == {"torch"}


def test_the_scripts_and_vlmkit_import_downwards_and_no_trainer():
    allowed = {path: {"dadpo", "vlmkit"} for path in ROOT.glob("vlmkit/*.py")}
    for number, script in enumerate(SCRIPTS[1:], start=1):
        allowed[ROOT / f"{script}.py"] = {"vlmkit", *SCRIPTS[:number]}
    for path, ours in allowed.items():
        assert packages(path) & OURS <= ours, path
        assert not packages(path) & {"trl", "peft", "accelerate", "datasets"}, path
        assert not [name for name in imports(path) if "Trainer" in name], path
        assert packages(path, eager_only=True) <= REQUIRED | WITH_TORCH | OURS, path


IMPORT_AND_LIST = """
import importlib, sys

for name in sys.argv[1:]:
    importlib.import_module(name)
print(*sys.modules)
"""


def test_importing_a_command_loads_no_slow_or_optional_library():
    """A lazy import is loaded at once if a NamedTuple or a dataclass has it as a field's type."""
    files = launch.find_commands().values()
    modules = [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files]
    command = [sys.executable, "-c", IMPORT_AND_LIST, *modules]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    loaded = set(result.stdout.split())
    assert {"train", "extras.blind.figures", "extras.common.judge"} <= loaded
    assert not loaded & {"transformers", "open_clip", "trl", "peft", "datasets", "bitsandbytes"}
    assert not loaded & {"matplotlib", "scipy", "openai", "openpyxl", "nltk", "tensorboard"}


def test_vlmkit_does_not_train():
    for path in ROOT.glob("vlmkit/*.py"):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        called = {getattr(n.func, "attr", None) for n in nodes if isinstance(n, ast.Call)}
        assert not called & {"backward", "step", "dadpo_loss", "anchor_loss"}, path


def test_no_extra_is_anothers_library():
    for path in ROOT.glob("extras/**/*.py"):
        own = path.relative_to(ROOT / "extras").parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports(path) if name.startswith("extras.")}
        assert used <= SHARED_EXTRAS | {own}, path


def test_the_product_patches_nothing_and_assigns_to_no_flag():
    for path in [*ROOT.glob("*.py"), *ROOT.glob("vlmkit/*.py"), *ROOT.glob("extras/**/*.py")]:
        assert not [name for name in imports(path) if name.startswith("unittest")], path
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                assert ast.unparse(node.value) != "args", (path, node.lineno)


def test_no_test_file_imports_another():
    for path in ROOT.glob("tests/**/*.py"):
        assert not [name for name in packages(path) if name.startswith("test")], path
