import gc
import os

# Tiny models gain nothing from threads, and tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from functools import cache  # noqa: E402

import pytest  # noqa: E402
import tiny  # noqa: E402
from helpers import ROOT, write_pairs  # noqa: E402

import score  # noqa: E402


def pytest_configure(config):
    """A deprecated call of ours fails the test that makes it."""
    for category in "DeprecationWarning", "FutureWarning":
        config.addinivalue_line(
            "filterwarnings", f"error::{category}:(dadpo|score|train|eval|vlmkit|extras)\\b"
        )


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked at exit


@pytest.fixture(scope="module", autouse=True)
def frozen_libraries():
    """Or each full collection walks all that is imported, which is a fifth of a test's time."""
    gc.collect()  # frozen garbage would stay for good
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """Benchmark files and photos that may not be redistributed, in a folder beside the checkout."""
    folder = ROOT.parent / "shared"
    if not (folder / "benchmarks").is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            f"needs the benchmark files in {folder}"
        )
    return folder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models(family) -> the folder of a tiny model."""
    return cache(lambda family: str(tiny.build(family, tmp_path_factory.mktemp(family))))


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    tiny.build_clip(folder)
    return f"local-dir:{folder}"


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """A pair file with its images beside it."""
    return write_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="session")
def scored(models, clip, pairs):
    """`pairs`, scored by the tiny LLaVA."""
    out = pairs.with_name("scored.jsonl")
    score.main(
        ["--data", str(pairs), "--model", models("llava15"), "--clip", clip, "--out", str(out)]
    )
    return out
