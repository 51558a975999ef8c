"""Check an answer sheet, translate and group its answers, and weigh them by confidence (Eqs. 1-2).

Nothing is sent anywhere without --judge-url. The other commands take the folder that this writes as --people.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

import score
import train
from eval import SHORT, first_word, json_lines, refuse_ids
from extras.benchmarks import vqa
from extras.blind import equations, judged, questions, sheet
from extras.blind.questions import Item
from extras.blind.sheet import Response
from score import InputError, field, say

FILES = ["people.jsonl", "distributions.jsonl"]


def flags() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    questions.flags(parser)
    source, add = parser.add_mutually_exclusive_group(required=True), parser.add_argument
    source.add_argument("--sheet", type=Path, help="CSV, .xlsx or JSON Lines: rater, question_id, answer, confidence")
    source.add_argument("--truth", action="store_true", help="VQAv2's own ten answers, by people who saw the image")
    add("--encoding", default="utf-8-sig", help="of a CSV file, such as utf-16 or cp949 (UTF-8)")
    add("--group", choices=["vqa", "judge"], default="vqa", help="what decides that answers are equal (%(default)s)")
    judged.flags(parser)
    add("--out", type=Path, required=True, help="the folder for the checked answers")
    add("--overwrite", action="store_true", help="replace what another run left at --out")
    return parser


def normal_form(item: Item, text: str) -> str:
    """phi of Eq. 1 without a judge. An answer of which VQA's normalisation leaves nothing, such as 'a', is kept."""
    if item.benchmark == "vqav2":
        return vqa.normalise(text.lower()) or text.lower()
    if item.benchmark == "pope" and (word := first_word(text)):
        return word.lower()
    if item.benchmark == "mmstar" and re.match(r"(?i)(option )?\(?[a-d]($|[).:])", text):
        return str(questions.option_letter(text))
    raise InputError(f"{item.id} takes {'yes or no' if item.benchmark == 'pope' else 'a letter from A to D'}")


def normalise(responses: list[Response], items: dict[str, Item]) -> list[Response]:
    """Fill in the canonical answers. One that the sheet gives is kept."""
    done, faults = [], []
    for response in responses:
        item = items[response.question_id]
        try:
            own = normal_form(item, response.answer)
            canonical = normal_form(item, response.canonical) if response.canonical else own
            # POPE's parser would read a person's "NO" as yes.
            answer = response.answer if item.benchmark == "vqav2" else own
            done.append(response._replace(answer=answer, canonical=canonical))
        except InputError as error:
            faults.append(f"{response.where}: {error}, not {response.canonical or response.answer!r}")
    score.refuse_rows(faults)
    return done


def translate(args: argparse.Namespace, responses: list[Response], items: dict[str, Item]) -> list[Response]:
    """An answer in another script would match no English one, and pass for a wrong guess."""
    foreign = [r for r in responses if r.rater and sheet.is_foreign(r.answer)]
    if not args.judge_model:
        advice = " in another script; put them into English, or name a --judge-url and --judge-model to do so"
        score.refuse_rows([f"{r.where}: {r.answer!r}" for r in foreign], advice)
    asked = [(r.where, items[r.question_id].prompt.removesuffix(SHORT), r.answer) for r in foreign]
    english = dict(zip(foreign, judged.translate(args, asked)))
    return [r._replace(answer=english.get(r, r.answer)) for r in responses]


def by_question(responses: list[Response]) -> dict[str, list[Response]]:
    parts: dict[str, list[Response]] = {}
    for response in responses:
        parts.setdefault(response.question_id, []).append(response)
    return parts


def merge_synonyms(args: argparse.Namespace, responses: list[Response], items: dict[str, Item]) -> list[Response]:
    """The judge sees each normal form once, and only questions with open answers on which people differ."""
    distinct = {key: sorted({r.canonical for r in part}) for key, part in by_question(responses).items()}
    keys = [key for key, answers in distinct.items() if len(answers) > 1 and items[key].benchmark == "vqav2"]
    asked = [(key, items[key].prompt.removesuffix(SHORT), distinct[key]) for key in keys]
    phi = dict(zip(keys, judged.group(args, asked)))
    return [
        r._replace(canonical=normal_form(items[key], phi[key][r.canonical])) if (key := r.question_id) in phi else r
        for r in responses
    ]


def distributions(responses: list[Response]) -> dict[str, dict[str, float]]:
    """H for each question. The paper rates confidence from 1 to 5 and uses it in [0, 1], without saying how.

    We divide by 5: mapping 1 to 0 would leave a question on which everyone merely guessed with no distribution.
    """
    return {
        key: equations.human_distribution([r.canonical for r in part], [r.confidence / 5 for r in part])
        for key, part in by_question(responses).items()
    }


def load(folder: Path, items: list[Item]) -> list[Response]:
    """What `main` wrote, for the benchmarks that `items` come from."""
    if not (path := folder / "people.jsonl").is_file():
        raise InputError(f"{folder} has no people.jsonl; --people is the --out of `python -m extras.blind people`")
    kinds = {"rater": str | None, "question_id": str, "answer": str, "confidence": int, "canonical": str}
    rows = score.read_records(path)
    every = [Response(where, *(field(where, row, n, kind=kind) for n, kind in kinds.items())) for where, row in rows]
    known, benchmarks = {item.id for item in items}, {item.benchmark for item in items}
    responses = [r for r in every if r.question_id.partition(":")[0] in benchmarks]
    refuse_ids(path, {"ids that the given downloads lack": sorted({r.question_id for r in responses} - known)})
    if not responses:
        raise InputError(f"{path} has no answers to {' or '.join(sorted(benchmarks))}")
    if len(responses) < len(every):
        say(f"note: {len(every) - len(responses)} answers in {path} are to a benchmark that was not given")
    return responses


def main(args: argparse.Namespace) -> None:
    if (args.judge_url or args.group == "judge") and not args.judge_model:
        raise InputError("--judge-url and --group judge need a --judge-model")
    items = questions.load(args)
    by_id = {item.id: item for item in items}
    written = sheet.true_responses(args, items) if args.truth else sheet.read_sheet(args.sheet, items, args.encoding)
    if args.sheet and args.sheet.resolve() in [args.out.resolve() / name for name in FILES]:
        raise InputError(f"the files that go into --out would replace {args.sheet}; choose another --out")
    normalise([r for r in written if not sheet.is_foreign(r.answer)], by_id)  # fail before the judge is paid
    settings = {"sheet_hash": score.fingerprint([r[1:] for r in written]), "group": args.group}
    settings["judge_model"] = args.judge_model
    train.check_folder(args.out, FILES, settings, args.overwrite)

    responses = normalise(translate(args, written, by_id), by_id)
    if args.group == "judge":
        responses = merge_synonyms(args, responses, by_id)
    human = distributions(responses)
    train.claim(args.out, FILES, settings, args.overwrite, vars(args))
    rows = (r._asdict() | {"written": w.answer} for r, w in zip(responses, written))
    score.write_whole(args.out / "people.jsonl", [json_lines(rows)])
    rows = ({"question_id": key, "distribution": h} for key, h in human.items())
    score.write_whole(args.out / "distributions.jsonl", [json_lines(rows)])

    raters = Counter(r.rater for r in responses if r.rater)
    source = f"{len(raters)} raters" if raters else "the benchmark's own labels (not blind, and no raters)"
    say(f"{len(responses)} answers to {len(human)} questions from {source}")
    translated = sum(bool(w.rater) and sheet.is_foreign(w.answer) for w in written)
    say(f"{translated} translated; {sum(map(len, human.values())) / len(human):.2f} distinct answers a question")
    for rater, count in raters.items():
        if count < len(human):
            say(f"note: {rater} answered {count} of the {len(human)} questions")
    say(f"wrote {args.out}")
