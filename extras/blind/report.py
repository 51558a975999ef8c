"""Print Tables 1-3 and draw Figures 1-6 from answer files.

The only model that it loads is the sentence embedder.
"""

import argparse
import io
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

lazy import matplotlib

from extras.blind import (
    examples,
    figures,
    layout,
    patterns,
    people,
    questions,
    sighted_set,
    similarity,
    study,
    tables,
)
from extras.blind.layout import Table
from extras.blind.questions import Downloads, Item
from extras.blind.study import Study
from vlmkit import files, identity, outputs
from vlmkit.errors import InputError, refuse_ids
from vlmkit.ranks import print0

TEXT = "tables.txt"
JSON = "tables.json"
MAX_RATERS = 100  # the jackknife's work grows with the cube of their number
FIGURE_NEEDS = {
    1: "VQAv2's yes/no or number questions",
    2: "--people, and a VLM's sighted answers",
    3: "raters and VQAv2 questions that no alignment saw, and a VLM's accuracy and correlation",
    4: "a held-out question that a base model got right blind, and its alignment answers otherwise",
    5: "VQAv2's open questions",
    6: "--people",
}


class Report(NamedTuple):
    printed: list[Table]
    only_drawn: list[Table]
    pngs: dict[int, bytes]  # by number, the figures that the answers suffice for


def main(args: argparse.Namespace) -> None:
    if not (find_spec("scipy") and find_spec("matplotlib")):
        raise InputError("a report needs SciPy and Matplotlib: pip install scipy matplotlib")
    if not (args.people or args.runs):
        raise InputError("there is nothing to report on; give --people, --runs or both")

    items = questions.load(Downloads(args.vqav2, args.mmstar, args.pope))
    whole = read_study(items, args.people, args.runs, args.condition, args.subset)
    sighted = sighted_set.read(args.sighted, items, whole, args.subset) if args.sighted else None

    settings = {"reported": identity.fingerprint(whole, sighted), "embedder": args.embedder}
    other_files = [TEXT, *map(figure_file, FIGURE_NEEDS)]
    output = outputs.Output(
        args.out, "blind report", settings, vars(args), args.overwrite, JSON, other_files
    )
    outputs.check(output)

    whole = with_cosines(whole, args.embedder)
    if sighted:
        sighted = with_cosines(sighted, args.embedder)
    report = analyse(whole, sighted)
    with outputs.begin(output):
        write(args.out, report)


def read_study(
    items: list[Item], people_folder: Path | None, folders: list[Path], condition: str, subset: bool
) -> Study:
    """All but the cosines, for which a model is loaded."""
    raters = []
    if people_folder:
        raters = study.as_subjects(people.load(people_folder, items), condition)
    if len(raters) > MAX_RATERS:
        limit = f"a report takes at most {MAX_RATERS}"
        raise InputError(f"{people_folder} has {len(raters)} raters, and {limit}")

    runs = [study.read_run(folder, items) for folder in folders]
    names = Counter(run.name for run in runs)
    repeated = [name for name, count in names.items() if count > 1]
    refuse_ids("--runs", {"folder names that stand for more than one model": repeated})
    for run in runs:
        if condition not in run.answers:
            remedy = "get them, or choose another --condition"
            raise InputError(f"{run.name} has no {condition} answers; {remedy}")
    study.require_same_photos(folders)
    return Study(study.common_questions(items, raters, runs, subset), raters, runs, condition, {})


def with_cosines(part: Study, embedder: str) -> Study:
    cosine = study.measure_cosines(embedder, part.items, part.people + part.runs)
    return part._replace(cosine=cosine)


def analyse(whole: Study, sighted: Study | None) -> Report:
    """`sighted` is the separate set for accuracy with the image, if there is one."""
    before = study.zero_shot(whole)
    after = study.held_out(whole)
    shares = patterns.answer_shares(before)
    regimes = patterns.regimes(before)
    matrices = patterns.matrices(before)
    changes = examples.answer_changes(after)
    agreement = patterns.agreement(before, "agreement", "Agreement with people")

    printed = tables.blind_accuracy(before)
    printed.append(tables.conditions(before.runs, before.items, groups=False))
    printed.append(tables.supervision(after, sighted))
    printed.append(tables.conditions(before.runs, before.items, groups=True))
    printed.append(tables.adapters(after))
    if sighted:
        printed.append(sighted_set.accuracy(sighted))
    printed += [*shares, regimes, examples.by_regime(before), agreement]
    if any(run.alignment for run in whole.runs):
        title = "Agreement after alignment, on questions and raters that no alignment saw"
        agreement = patterns.agreement(after, "agreement_held_out", title)
        if whole.people and not agreement.rows:
            remedy = "align with a --test share, fewer raters and one --seed"
            agreement.notes.append(f"None is left; {remedy}.")
        printed += [agreement, examples.changes_table(changes)]

    with matplotlib.rc_context(figures.STYLE):
        drawn = {
            1: figures.answer_bars(shares),
            2: figures.regime_squares(regimes),
            3: figures.agreement_scatter(sighted or after, agreement),
            4: figures.answer_changes(changes),
            5: figures.similarity_curves(before),
            6: figures.rater_matrix(matrices),
        }
        pngs = {}
        for number, figure in drawn.items():
            if figure is not None:
                png = io.BytesIO()
                figure.savefig(png, format="png", dpi=150)
                pngs[number] = png.getvalue()
    return Report([table for table in printed if table.rows or table.notes], matrices, pngs)


def figure_file(number: int) -> str:
    return f"figure{number}.png"


def write(folder: Path, report: Report) -> None:
    text = "\n".join(map(layout.render, report.printed))
    print0(text)
    outputs.write(folder, TEXT, text)
    for number, needs in FIGURE_NEEDS.items():
        if number in report.pngs:
            outputs.write(folder, figure_file(number), report.pngs[number])
        else:
            print0(f"Figure {number} is not drawn: it needs {needs}.")
    content = layout.as_json(report.printed + report.only_drawn)
    outputs.write(folder, JSON, files.json_text(content))
    print0(f"wrote {', '.join([*map(figure_file, report.pngs), JSON, TEXT])} in {folder}")


def add_flags(parser: argparse.ArgumentParser) -> None:
    questions.add_flags(parser)
    add = parser.add_argument
    add("--people", type=Path, help="the folder that the people command wrote")
    folders: dict = {"type": Path, "nargs": "+", "default": [], "metavar": "DIR"}
    add("--runs", **folders, help="folders that the answer command wrote")
    add("--sighted", **folders, help="those models' answers on other photos, for Table 3, Figure 3")
    add("--condition", choices=study.BLIND_CONDITIONS, default="instructed", help="the blind one")
    add("--subset", action="store_true", help="keep only the questions that all models answered")
    add("--embedder", default=similarity.MINILM, help="a sentence model with mean pooling")
    add("--out", type=Path, required=True, help="the folder for the tables and figures")
    add("--overwrite", action="store_true", help="replace what this command wrote at --out before")
