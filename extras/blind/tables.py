"""Tables 1-3, and the numbers behind the figures. Accuracies, similarities and gains are in percent."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from extras.benchmarks import mmstar
from extras.blind import questions, stats
from extras.blind.questions import Item, by_benchmark, by_group
from extras.blind.stats import Estimate
from extras.blind.study import CONDITIONS, Study, Subject, having, open_questions, scores, similarities

COMPARED = "max_tiles", "dtype", "max_new_tokens", "instruction"  # these would pass for an adapter's effect
ANSWER_BINS = {"yes/no": ["yes", "no", "other"], "number": [*map(str, range(10)), "10+", "other"]}


class Table(NamedTuple):
    key: str
    title: str
    rows: list[dict[str, Any]]
    notes: list[str]
    digits: int = 1


def cell(value: Any, digits: int) -> str:
    if isinstance(value, Estimate):
        interval = f" [{cell(value.low, digits)}, {cell(value.high, digits)}]"
        return cell(value.value, digits) + interval * (not math.isnan(value.value + value.low))
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:z.{digits}f}"
    return str(value)


def render(table: Table) -> str:
    titles = dict.fromkeys(key for row in table.rows for key in row)
    columns = [[title, *(cell(row.get(title, "-"), table.digits) for row in table.rows)] for title in titles]
    columns = [column for column in columns if set(column[1:]) != {"-"}]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in columns]
    return "\n".join([table.title, *("  ".join(line).rstrip() for line in zip(*padded)), *table.notes]) + "\n"


def as_json(tables: list[Table]) -> dict:
    def plain(value: Any) -> Any:
        if isinstance(value, Estimate):
            return {key: plain(part) for key, part in value._asdict().items()}
        return None if isinstance(value, float) and math.isnan(value) else value

    return {
        t.key: {"rows": [{k: plain(v) for k, v in row.items()} for row in t.rows], "notes": t.notes} for t in tables
    }


def percent(values: np.ndarray) -> float:
    """The mean over the answers that were given."""
    given = values[~np.isnan(values)]
    return 100 * float(given.mean()) if len(given) else math.nan


def paired(differences: np.ndarray, clusters: Sequence[str]) -> Estimate:
    """No interval without SciPy, which a run that has just taken hours must not fail for."""
    try:
        return stats.clustered_mean(differences, clusters)
    except ImportError:
        return Estimate(float(differences.mean()))


def difference(a: np.ndarray, b: np.ndarray, items: list[Item]) -> Estimate:
    return paired(100 * (a - b), [item.image for item in items])


def sides(study: Study, items: list[Item]) -> list[tuple[str, list[Subject]]]:
    """The people together, and each model."""
    people, runs = (having(subjects, items, study.condition) for subjects in (study.people, study.runs))
    return [(f"People (N={len(people)})", people)] * bool(people) + [(run.name, [run]) for run in runs]


def blind_accuracy(study: Study) -> list[Table]:
    """Table 1, a part for each benchmark. 'all' is over questions, not over groups, as in the paper."""
    tables = []
    for benchmark, items in by_benchmark(study.items).items():
        rows, groups = [], by_group(items) | {"all": items}
        for name, subjects in sides(study, items):
            row: dict = {"who": name, "kind": subjects[0].kind}
            for group, part in groups.items():
                row[group] = percent(np.array([scores(s, study.condition, part) for s in subjects]))
            if open_questions(items):
                row["similarity"] = percent(np.array([similarities(study, s, study.condition) for s in subjects]))
            rows.append(row)
        note = "Questions: " + ", ".join(f"{group} {len(part)}" for group, part in groups.items()) + "."
        title = f"Table 1, {benchmark}: blind accuracy ({study.condition} condition)"
        tables.append(Table(f"table1_{benchmark}", title, rows, [note]))
    return tables


def conditions(runs: list[Subject], items: list[Item], groups: bool) -> Table:
    """Table 2. Section 2.1 takes the gain against the instructed condition; the plain gain is against the other."""
    rows, notes = [], []
    for benchmark, whole in by_benchmark(items).items():
        for run in (run for run in runs if any(having([run], whole, condition) for condition in CONDITIONS)):
            for group, part in ({"all": whole} | (by_group(whole) if groups else {})).items():
                sighted, blind, instructed = (scores(run, condition, part) for condition in CONDITIONS)
                row = {"model": run.name, "benchmark": benchmark, "group": group, "questions": len(part)}
                row |= dict(zip(CONDITIONS, map(percent, (sighted, blind, instructed))))
                row["instruction effect"] = difference(instructed, blind, part)
                row["gain"], row["plain gain"] = difference(sighted, instructed, part), difference(sighted, blind, part)
                rows.append(row)
            notes += form_notes(run, whole) if groups else []
    if groups:
        return Table("by_group", "Accuracy, gain and the instruction's effect, by answer type or category", rows, notes)
    return Table("table2", "Table 2: accuracy, gain and the instruction's effect", rows, notes)


def form_notes(run: Subject, items: list[Item]) -> list[str]:
    """How far the answers' form, and not their content, decided a benchmark's score."""
    given = {c: [run.answers[c][item.id] for item in items] for c in run.answers if having([run], items, c)}
    odd = {c: sum(not questions.is_readable(item, text) for item, text in zip(items, given[c])) for c in given}
    label, notes = f"{run.name}, {items[0].benchmark}: ", []
    if any(odd.values()):
        notes.append(label + "answers not in the form asked for: " + ", ".join(f"{c} {n}" for c, n in odd.items()))
    if items[0].benchmark == "mmstar":
        right = {c: np.mean([mmstar.chosen_letter(t) == item.truth for item, t in zip(items, given[c])]) for c in given}
        notes.append(label + "by the official matcher: " + ", ".join(f"{c} {100 * x:.1f}" for c, x in right.items()))
    return notes


def supervision(study: Study) -> Table:
    """Table 3: trained on the true answers minus trained on people's. The paper leaves open under which condition."""
    aligned = [run for run in study.runs if run.kind == "aligned"]
    recipe = {run.name: (run.settings["model"], run.settings["alignment"]["objective"]) for run in aligned}
    items, rows = by_benchmark(study.items).get("vqav2", []), []
    for control in (run for run in aligned if not run.settings["alignment"]["raters"]):
        for run in (run for run in aligned if run.settings["alignment"]["raters"] and items):
            if recipe[run.name] != recipe[control.name]:
                continue
            for condition in "sighted", study.condition:
                row = {"true answers": control.name, "people's": run.name, "objective": recipe[run.name][1]}
                accuracy = difference(scores(control, condition, items), scores(run, condition, items), items)
                alike = percent(similarities(study, control, condition) - similarities(study, run, condition))
                rows.append(row | {"condition": condition, "accuracy": accuracy, "similarity": alike})
    title = "Table 3: training on the true answers minus training on people's, on held-out VQAv2 questions"
    needs = "Needs two runs aligned from one model with one objective, one of them with --truth."
    return Table("table3", title, rows, [f"Questions: {len(items)}."] if rows else [needs], digits=2)


def adapters(study: Study) -> Table:
    """What each adapter changed. A larger gain with no better sighted accuracy only means worse guessing."""
    rows, notes = [], set()
    plain = [run for run in study.runs if run.kind == "VLM" and not run.settings.get("adapter_hash")]
    for benchmark, items in by_benchmark(study.items).items():
        for run in (run for run in having(study.runs, items, study.condition) if run.settings.get("adapter_hash")):
            for base in having(plain, items, study.condition):
                if base.settings.get("model") != run.settings["model"]:
                    continue
                if odd := [key for key in COMPARED if base.settings.get(key) != run.settings.get(key)]:
                    notes.add(f"{run.name} and {base.name} also differ in {', '.join(odd)}.")
                before, after = ([scores(s, c, items) for c in ("sighted", study.condition)] for s in (base, run))
                row = {"adapter": run.name, "base": base.name, "benchmark": benchmark, "questions": len(items)}
                row |= {"sighted before": percent(before[0]), "sighted after": percent(after[0])}
                row["sighted change"] = difference(after[0], before[0], items)
                row["blind change"] = difference(after[1], before[1], items)
                rows.append(row | {"gain change": difference(after[0] - after[1], before[0] - before[1], items)})
    return Table(
        "adapters", "Adapters against their base model, on questions that no alignment saw", rows, sorted(notes)
    )


def answer_bin(item: Item, text: str) -> str:
    short = questions.reduce(item, text) or ""
    if item.group == "number" and short.isdecimal():
        return str(int(short)) if float(short) < 10 else "10+"
    return short if item.group == "yes/no" and short in ("yes", "no") else "other"


def answer_shares(study: Study) -> list[Table]:
    """Figure 1's numbers."""
    tables = []
    for group, items in by_group(by_benchmark(study.items).get("vqav2", [])).items():
        if group not in ANSWER_BINS:
            continue
        given = {"True answers": [(item, text) for item in items for text in item.truth]}
        for name, subjects in sides(study, items):
            answers = [subject.answers[study.condition] for subject in subjects]
            given[name] = [(item, own[item.id]) for own in answers for item in items if item.id in own]
        counts = {name: Counter(answer_bin(*pair) for pair in pairs) for name, pairs in given.items()}
        rows = [{"who": name} | {b: 100 * n[b] / n.total() for b in ANSWER_BINS[group]} for name, n in counts.items()]
        tables.append(Table(f"answers_{group}", f"Blind answers to {group} questions", rows, []))
    return tables


def rated(study: Study) -> dict[str, tuple[list[Item], list[Subject], np.ndarray]]:
    """For each benchmark that people answered: (the questions that they did, the people, their scores (R, Q))."""
    parts = {}
    for benchmark, items in by_benchmark(study.items).items():
        if people := having(study.people, items, study.condition):
            items = [item for item in items if having(people, [item], study.condition)]
            parts[benchmark] = items, people, np.array([scores(person, study.condition, items) for person in people])
    return parts


def regimes(study: Study) -> Table:
    """Figure 2's numbers. As people are, the VLMs are averaged before the threshold."""
    rows = []
    for benchmark, (items, _, human) in rated(study).items():
        if runs := having(study.runs, items, "sighted", study.condition):
            means = [np.array([scores(run, c, items) for run in runs]) for c in (study.condition, "sighted")]
            for name, (count, gain) in stats.regime_gains(*map(stats.consensus, [human, *means])).items():
                rows.append({"benchmark": benchmark, "regime": name, "questions": count, "gain": 100 * gain})
    return Table("regimes", "Gain by who is right without the image", rows, [])


def agreement(study: Study, key: str, title: str) -> Table:
    """Spearman's rho of each person with the others' mean, and of each model with everyone's."""
    rows, notes = [], []
    for benchmark, (items, people, human) in rated(study).items():
        runs = having(study.runs, items, study.condition)
        own = {(s.kind, s.name): scores(s, study.condition, items) for s in people + runs}
        found = [(p.name, p.kind, Estimate(float(rho))) for p, rho in zip(people, stats.with_the_others(human))]
        found.append((f"mean of {sum(map(stats.varies, human))}", "people", stats.human_agreement(human)))
        found += [(run.name, run.kind, stats.model_agreement(own[run.kind, run.name], human)) for run in runs]
        for kind in "LLM", "VLM":  # here the models are the raters that the jackknife leaves out
            if rhos := [rho.value for name, k, rho in found if k == kind and stats.varies(own[k, name])]:
                found.append((f"mean of {len(rhos)}", f"{kind}s", stats.jackknife(np.mean, np.array(rhos))))
        rows += [{"benchmark": benchmark, "who": name, "kind": kind, "rho": rho} for name, kind, rho in found]
        notes.append(f"{benchmark}: {len(items)} questions, {len(people)} raters.")
        for name, kind in ((name, kind) for name, kind, rho in found if (kind, name) in own and math.isnan(rho.value)):
            if stats.varies(own[kind, name]):
                notes.append(f"{benchmark}: {name} has no correlation: the others' mean is missing or never varies.")
            else:
                notes.append(f"{benchmark}: {name} has no correlation and is in no mean: all their scores are equal.")
    return Table(key, title, rows, notes, digits=3)


def matrices(study: Study) -> list[Table]:
    """Figure 6's numbers, people first."""
    tables = []
    for benchmark, (items, people, _) in rated(study).items():
        subjects = people + having(study.runs, items, study.condition)
        matrix = stats.agreement_matrix(np.array([scores(subject, study.condition, items) for subject in subjects]))
        rows = [
            {"who": subject.name, "kind": subject.kind} | {str(i): rho for i, rho in enumerate(row, start=1)}
            for subject, row in zip(subjects, matrix.tolist())
        ]
        tables.append(Table(f"matrix_{benchmark}", benchmark, rows, [], digits=2))
    return tables
