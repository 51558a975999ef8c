"""Compare DA-DPO with DPO on real photos, by driving the real scripts.

    python -m extras.experiment --photos objects.jsonl --chair DIR --out runs/experiment

It splits the photos, and makes easy and hard pairs from the training part. A pilot on the
validation part says whether they could show an effect. Then each variant trains with each seed,
and only then is the test part opened. Run the same command again to resume.
"""

import argparse
import importlib.util
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

import dadpo
from extras.common import folders
from extras.common.difficulty import voting_gaps, with_beta_hat
from extras.experiment import data, pairing, report, steps
from extras.experiment.data import Photo
from extras.experiment.steps import DPO, VARIANTS, Setup
from vlmkit import cli, files, identity, models, outputs, scored, tables
from vlmkit.errors import InputError
from vlmkit.word_rules import chair_rules

RECALL_LOSS = 2  # the points of recall that a learning rate may cost
# The other flags may change, since their values are in the names of the folders.
FIXED = "clip", "dtype", "tokens", "samples", "temperature", "hold_out", "batch_size"


def check_output(setup: Setup, photos_hash: str) -> outputs.Output:
    """The experiment that `setup` describes. A folder that holds another is refused."""
    settings = {name: getattr(setup, name) for name in FIXED}
    settings |= {"model": setup.model, "photos": photos_hash}
    choice = models.ModelChoice(setup.model, dtype=setup.dtype, max_tiles=1)
    model_id = models.load_vlm(choice, torch.device("cpu")).id
    settings |= {"weights": model_id.weights, "image_settings": model_id.image_settings}

    stored = outputs.read_settings(setup.out)
    changes = outputs.differences(stored, settings)
    if stored.get("written_by") == "experiment" and changes:
        cause = f"holds another experiment ({'; '.join(changes)})"
        raise InputError(f"{setup.out} {cause}; choose another --out")
    # Another recipe can always be added, so no file marks the folder as finished.
    return outputs.Output(setup.out, "experiment", settings, {}, False, outputs.WORK_FINISHED)


def side_by_side[T](jobs: list[Callable[[], T]], width: int, name: str) -> list[T]:
    with ThreadPoolExecutor(width) as pool:
        finished = pool.map(lambda job: job(), jobs)
        return list(tqdm(finished, name, total=len(jobs), unit="model"))


def easy_pairs(setup: Setup, photos: list[Photo], chair: Path) -> list[list[dict]]:
    """Those of each kind. They need captions."""
    captioned = [photo for photo in photos if photo.captions]
    if not captioned:
        return []
    of_noised = pairing.read_answers(steps.caption_noised(setup, captioned), captioned)
    swapped = pairing.swapped_pairs(captioned, chair / "synonyms.txt")
    return [swapped, pairing.noised_pairs(captioned, of_noised)]


def score_pairs(setup: Setup, pairs: list[dict]) -> Path:
    """Returns a folder for this set of pairs, with a scored file for each way to set beta_hat."""
    name = f"pairs-{identity.fingerprint(pairs)[:6]}"
    folder = setup.out / name
    folders.provide(setup.out, {f"{name}/pairs.jsonl": "".join(files.json_lines(pairs))})
    steps.score(setup, folder / "pairs.jsonl", "train", setup.base, folder / steps.SCORED)

    # The held-out pairs get a beta_hat too, which says how hard they would pull.
    records = scored.read(folder / steps.SCORED)
    beta_hat = dadpo.difficulty_weights(voting_gaps(records))  # (N,) in [1, 2]
    for file, values in (steps.WEIGHTED, beta_hat), (steps.REVERSED, 3 - beta_hat):
        lines = files.json_lines(with_beta_hat(records, values))
        folders.provide(setup.out, {f"{name}/{file}": "".join(lines)})
    return folder


def best_lr(base: dict, by_lr: dict[float, dict]) -> float:
    """The lowest CHAIRi among the rates that keep their recall. If none does, the best recall."""
    if "no_score" in base:
        raise InputError("most of the base model's descriptions cannot be read; try more --tokens")
    costs = []
    for lr, metrics in by_lr.items():
        if "no_score" not in metrics:
            recall_lost = max(0, base["recall"] - RECALL_LOSS - metrics["recall"])
            costs.append((recall_lost, metrics["chair_i"], lr))
    if not costs:
        raise InputError("at every rate, most descriptions cannot be read; try lower --lrs")
    _, _, lr = min(costs)
    return lr


def choose_lr(setup: Setup, folder: Path, lrs: list[float], seed: int) -> float:
    """DPO chooses, so that the choice cannot favour the method."""
    if len(lrs) == 1:
        return lrs[0]

    def validate(lr: float | None) -> dict:
        run = steps.train(setup, folder, DPO, lr, seed) if lr else setup.base
        return steps.chair(setup, run, "validation")

    jobs: list[Callable[[], dict]] = [partial(validate, lr) for lr in [None, *lrs]]
    base, *tried = side_by_side(jobs, setup.jobs, "validation")

    rows = [["", "CHAIRs", "CHAIRi", "recall", "words"]]
    for name, metrics in zip(["base", *(f"lr {lr:g}" for lr in lrs)], [base, *tried]):
        values = [metrics.get(key) for key in report.CHAIR]
        rows.append([name, *("n/a" if value is None else f"{value:.1f}" for value in values)])
    print(tables.text(rows))
    return best_lr(base, dict(zip(lrs, tried)))


def run_pilot(setup: Setup, folder: Path, lr: float, seed: int) -> report.Pilot:
    def validate(is_trained: bool) -> Path:
        run = steps.train(setup, folder, DPO, lr, seed) if is_trained else setup.base
        steps.score_retention(setup, run, "validation")
        return run

    jobs: list[Callable[[], Path]] = [partial(validate, False), partial(validate, True)]
    base, dpo = side_by_side(jobs, setup.jobs, "pilot")
    pairs = [fields for _, fields in scored.read(folder / steps.WEIGHTED)]
    beta_hat = torch.tensor([pair["beta_hat"] for pair in pairs])
    return report.pilot(base, dpo, beta_hat, [pair["kind"] for pair in pairs])


def train_and_test(
    setup: Setup, folder: Path, lr: float, seeds: list[int]
) -> dict[str, list[Path]]:
    """Returns each variant's runs."""
    runs: dict[tuple[str, int], Path] = {}

    def test(run: Path) -> None:
        steps.score_retention(setup, run, "test")
        steps.chair(setup, run, "test")

    def train_then_test(variant: str, seed: int) -> None:
        runs[variant, seed] = steps.train(setup, folder, variant, lr, seed)
        test(runs[variant, seed])

    jobs: list[Callable[[], None]] = [partial(test, setup.base)]
    for seed in seeds:
        jobs += [partial(train_then_test, variant, seed) for variant in VARIANTS]
    side_by_side(jobs, setup.jobs, "test")

    by_variant = {}
    for variant in VARIANTS:
        by_variant[variant] = [runs[variant, seed] for seed in seeds]
    return by_variant


def write_result(
    setup: Setup, folder: Path, recipe: dict, pilot: report.Pilot, runs: dict[str, list[Path]]
) -> None:
    summary = report.summarize(setup.base, runs, pilot)
    markdown = report.markdown(summary)
    out = folder / f"result-{identity.fingerprint(recipe, outputs.FORMAT)[:6]}"
    name = out.relative_to(setup.out).as_posix()
    result = files.json_text(recipe | report.as_json(summary))
    folders.provide(setup.out, {f"{name}/result.json": result, f"{name}/tables.md": markdown})
    print(f"\n{markdown}")

    every_run = []
    for seeds in runs.values():
        every_run += seeds
    for picture in "curves", "rewards":
        steps.run_command(setup, "extras.plot", [picture, *every_run], out / f"{picture}.png")
    print(f"wrote {out}")


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if importlib.util.find_spec("matplotlib") is None and not args.validation_only:
        raise InputError("the result has pictures, which need matplotlib: pip install matplotlib")
    setup = Setup(**{name: getattr(args, name) for name in Setup._fields})
    seeds = list(dict.fromkeys(args.seeds))
    photos = data.read_photos(args.photos, args.chair)
    parts = data.split(photos)
    training = parts["train"]
    # Read first, since it may be refused.
    by_kind = [pairing.sugarcrepe_pairs(training, args.sugarcrepe)] if args.sugarcrepe else []

    with outputs.begin(check_output(setup, data.content_hash(photos, args.chair))):
        for name, part in parts.items():
            folders.provide(setup.out, data.part_files(name, part, training, args.chair))
            questions = files.json_lines(pairing.yes_no_pairs(part, training, data.OBJECTS_ASKED))
            folders.provide(setup.out, {f"{name}/{steps.QUESTIONS}": "".join(questions)})

        samples = pairing.read_answers(steps.sample_descriptions(setup), training)
        by_kind.append(
            pairing.one_sentence_pairs(
                training, samples, chair_rules(args.chair), args.recall_bonus, args.pairs_per_photo
            )
        )
        pairs = []
        if args.yes_no_photos:
            pairs += pairing.yes_no_pairs(training[: args.yes_no_photos], training, 1)
        for of_kind in by_kind:
            pairs += pairing.at_most(args.hard_pairs // len(by_kind), of_kind)
        for of_kind in easy_pairs(setup, training, args.chair):
            pairs += pairing.at_most(args.easy_pairs // len(pairing.EASY), of_kind)
        if not pairs:
            raise InputError(
                "no pairs: the photos have no captions, and no sample invents an object"
            )
        folder = score_pairs(setup, pairs)
        kinds = Counter(pair["kind"] for pair in pairs)
        print(f"{len(pairs)} pairs in {folder}:", *(f"{kinds[kind]} {kind}" for kind in kinds))

        lr = choose_lr(setup, folder, sorted(set(args.lrs)), seeds[0])
        pilot = run_pilot(setup, folder, lr, seeds[0])
        print(f"every variant trains at lr {lr:g}\n{tables.text(pilot.table)}")
        if args.validation_only:
            print(f"wrote {folder}")
            return

        runs = train_and_test(setup, folder, lr, seeds)
        recipe = {"pairs": folder.name, "lr": lr, "epochs": args.epochs, "seeds": seeds}
        write_result(setup, folder, recipe, pilot, runs)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--photos", type=Path, required=True, help="JSON Lines of image and objects")
    add("--chair", type=Path, required=True, help="a folder with CHAIR's synonyms.txt, or your own")
    add("--sugarcrepe", type=Path, help="a folder with SugarCrepe's .json files, for hard pairs")
    add("--out", type=Path, default="runs/experiment", help="the experiment's folder")
    add("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a hub name or a folder")
    add("--clip", default="ViT-B-32-quickgelu", help="an open_clip model")
    add(
        "--dtype", choices=["float32", "bfloat16"], default="bfloat16", help="float32 on older CPUs"
    )
    add("--jobs", type=cli.positive, default=2, help="scripts side by side")
    add("--validation-only", action="store_true", help="stop after the pilot")

    add = parser.add_argument_group("the pairs").add_argument
    add("--easy-pairs", type=cli.positive, default=750, help="at most, shared between their kinds")
    add("--hard-pairs", type=cli.positive, default=250, help="likewise")
    add("--tokens", type=cli.positive, default=80, help="in a description")
    add("--samples", type=cli.positive, default=8, help="descriptions of a training photo")
    add("--temperature", type=cli.bounded(1e-3, 10), default=0.7, help="for those")
    add("--pairs-per-photo", type=cli.positive, default=3, help="the most pairs of descriptions")
    add("--recall-bonus", type=cli.bounded(0, 10), default=0.1, help="more favours naming objects")
    add("--yes-no-photos", type=cli.positive, help="photos that get two yes/no pairs")

    add = parser.add_argument_group("training").add_argument
    add("--hold-out", type=cli.bounded(0.01, 0.9), default=0.2, help="of the photos with pairs")
    add("--lrs", type=cli.bounded(1e-9, 1), nargs="+", default=[2e-5], help="to choose from")
    add("--epochs", type=cli.positive, default=1, help="passes over the pairs")
    add("--batch-size", type=cli.positive, default=4, help="pairs a step")
    add("--seeds", type=int, nargs="+", default=[1, 2, 3], help="each variant trains with each")
    return parser.parse_args(argv)


if __name__ == "__main__":
    cli.run(main)
