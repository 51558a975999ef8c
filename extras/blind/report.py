"""Print Tables 1-3 and draw Figures 1-3, 5 and 6 from answer files. Only the sentence embedder is loaded."""

import argparse
import io
import json
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import eval as evaluation
import score
import train
from extras.blind import figures, people, questions, similarity, study, tables
from extras.blind.study import Study
from extras.blind.tables import Table
from score import InputError, say

FILES = ["tables.txt", "tables.json", "figure[1-6].png"]
MAX_RATERS = 100  # the jackknife's work grows with the cube of their number
NEEDS = {
    1: "VQAv2's yes/no or number questions",
    2: "--people, and a VLM's sighted answers",
    3: "raters and VQAv2 questions that no alignment saw, and a VLM with sighted answers and a correlation",
    5: "VQAv2's open questions",
    6: "--people",
}


def flags() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    questions.flags(parser)
    add = parser.add_argument
    add("--people", type=Path, help="the folder that the people command wrote")
    add("--runs", type=Path, nargs="+", default=[], metavar="DIR", help="folders that the answer command wrote")
    add("--condition", choices=study.CONDITIONS[1:], default="instructed", help="the blind one to use (%(default)s)")
    add("--subset", action="store_true", help="keep only the questions that all the models answered")
    add("--embedder", default=similarity.MINILM, help="a sentence model with mean pooling (%(default)s)")
    add("--out", type=Path, required=True, help="the folder for the tables and figures")
    add("--overwrite", action="store_true", help="replace what another run left at --out")
    return parser


def read_study(args: argparse.Namespace) -> Study:
    """All but the cosines, for which a model is loaded."""
    if not (args.people or args.runs):
        raise InputError("there is nothing to report on; give --people, --runs or both")
    items = questions.load(args)
    raters = study.as_subjects(people.load(args.people, items), args.condition) if args.people else []
    if len(raters) > MAX_RATERS:
        raise InputError(f"{args.people} has {len(raters)} raters, and a report takes at most {MAX_RATERS}")
    runs = [study.read_run(folder, items) for folder in args.runs]
    repeated = [name for name, n in Counter(run.name for run in runs).items() if n > 1]
    evaluation.refuse_ids("--runs", {"folder names that stand for more than one model": repeated})
    for run in runs:
        if args.condition not in run.answers:
            raise InputError(f"{run.name} has no {args.condition} answers; get them, or choose another --condition")
    return Study(study.common_questions(items, raters, runs, args.subset), raters, runs, args.condition, {})


def analyse(whole: Study) -> tuple[list[Table], list[Table], dict]:
    """(the tables to print, those that are only drawn, the figures by number)."""
    before, after = study.zero_shot(whole), study.held_out(whole)
    shares, regimes, matrices = tables.answer_shares(before), tables.regimes(before), tables.matrices(before)
    agreements = [tables.agreement(before, "agreement", "Agreement with people")]
    if len(before.runs) < len(whole.runs):
        title = "Agreement after alignment, on questions and raters that no alignment saw"
        agreements.append(tables.agreement(after, "agreement_held_out", title))
        if whole.people and not agreements[-1].rows:
            agreements[-1].notes.append("None is left; align with a --test share, fewer raters and one --seed.")
    printed = [*tables.blind_accuracy(before), tables.conditions(before.runs, before.items, groups=False)]
    printed += [tables.supervision(after), tables.conditions(before.runs, before.items, groups=True)]
    printed += [tables.adapters(after), *shares, regimes, *agreements]
    drawn = {
        1: figures.answer_bars(shares),
        2: figures.regime_squares(regimes),
        3: figures.agreement_scatter(after, agreements[-1]),
        5: figures.similarity_curves(before),
        6: figures.rater_matrix(matrices),
    }
    return [table for table in printed if table.rows or table.notes], matrices, drawn


def main(args: argparse.Namespace) -> None:
    if not (find_spec("scipy") and find_spec("matplotlib")):
        raise InputError("a report needs SciPy and Matplotlib: pip install scipy matplotlib")
    import matplotlib

    whole = read_study(args)
    settings = {"reported": score.fingerprint(whole), "embedder": args.embedder}
    train.check_folder(args.out, FILES, settings, args.overwrite)
    whole = whole._replace(cosine=study.measure_cosines(args.embedder, whole.items, whole.people + whole.runs))
    train.claim(args.out, FILES, settings, args.overwrite, vars(args))

    with matplotlib.rc_context(figures.STYLE):
        printed, matrices, drawn = analyse(whole)
        text = "\n".join(map(tables.render, printed))
        score.write_whole(args.out / "tables.txt", [text])
        score.write_whole(args.out / "tables.json", [json.dumps(tables.as_json(printed + matrices), indent=2) + "\n"])
        say(text)
        for number, figure in drawn.items():
            if figure is None:
                say(f"Figure {number} is not drawn: it needs {NEEDS[number]}.")
                continue
            figure.savefig(png := io.BytesIO(), format="png", dpi=150)
            score.write_whole(args.out / f"figure{number}.png", [png.getvalue()])
    say(f"wrote {', '.join(sorted(path.name for name in FILES for path in args.out.glob(name)))} in {args.out}")
