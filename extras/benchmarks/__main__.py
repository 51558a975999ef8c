"""The command line; the package's docstring is its help."""

import eval as evaluation
import score
from extras import benchmarks
from extras.benchmarks import gqa, llava_bench, mme, mmhal, mmstar, objhal, seed, vqa

BENCHMARKS = {
    "objhal": objhal.BENCHMARK,
    "mme": mme.BENCHMARK,
    "gqa": gqa.BENCHMARK,
    "seed": seed.BENCHMARK,
    "vqav2": vqa.BENCHMARK,
    "mmstar": mmstar.BENCHMARK,
    "mmhal": mmhal.BENCHMARK,
    "llava-bench": llava_bench.BENCHMARK,
}


def main(argv: list[str] | None = None) -> None:
    evaluation.main(argv, BENCHMARKS, benchmarks.__doc__)


if __name__ == "__main__":
    score.run(main)
