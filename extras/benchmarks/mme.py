"""MME: two yes/no questions an image, in fourteen tasks. It has no ids: task, image and question make one."""

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import score
from eval import SHORT, Benchmark, Question, percent
from extras.benchmarks import counts
from score import InputError, field

PERCEPTION = ["existence", "count", "position", "color", "posters", "celebrity", "scene", "landmark", "artwork", "OCR"]
COGNITION = ["commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning"]


def parse(text: str) -> str | None:
    """The official rule looks at four characters, so 'Snow' is no and 'The answer is yes' is nothing."""
    return next((word for word in ("yes", "no") if word in text.lower()[:4]), None)


def bare(question: str) -> str:
    return question.replace("Please answer yes or no.", "").partition("\n")[0].strip()


def question_id(task: str, image: str, question: str) -> str:
    return f"{task}/{Path(image).stem} '{bare(question)}'"


def read_lines(path: Path, *columns: str) -> Iterator[tuple[str, list[str]]]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    for i, line in enumerate(lines, start=1):
        if line.strip():
            if len(cells := line.split("\t", len(columns) - 1)) < len(columns):
                raise InputError(f"{path}, line {i}: expected {', '.join(columns)}, with tabs between them")
            yield f"{path}, line {i}", cells


def root(args: Namespace) -> Path:
    """The release's folder, or the scorer's blank results, which have the labels but no images."""
    inner = (args.data / name for name in ("MME_Benchmark_release_version", "Your_Results", "labels"))
    return next(filter(Path.is_dir, inner), args.data)


def task_rows(folder: Path, task: str) -> Iterator[tuple[str, list[str]]]:
    """(file and line, [the image under `folder`, question, label])."""
    if (folder / f"{task}.txt").exists():
        for where, (image, *rest) in read_lines(folder / f"{task}.txt", "image", "question", "label"):
            yield where, [f"{task}/{image}", *rest]
        return
    split = (folder / task / "questions_answers_YN").is_dir()
    texts, images = (f"{task}/questions_answers_YN", f"{task}/images") if split else (task, task)
    names = {path.stem: path.name for path in sorted((folder / images).glob("*")) if path.suffix != ".txt"}
    for path in sorted((folder / texts).glob("[!.]*.txt")):
        for where, cells in read_lines(path, "question", "label"):
            yield where, [f"{images}/{names.get(path.stem, path.stem + '.jpg')}", *cells]


def questions(args: Namespace) -> list[Question]:
    found = []
    for task in PERCEPTION + COGNITION:
        for where, (image, text, label) in task_rows(root(args), task):
            if (label := label.strip().lower()) not in ("yes", "no"):
                raise InputError(f"{where}: the label must be Yes or No, not {label!r:.40}")
            found.append(Question(question_id(task, image, text), image, bare(text) + SHORT, (task, text, label)))
    if not found:
        raise InputError(f"{args.data} has none of MME's tasks, such as existence/ or existence.txt")
    return found


def read(args: Namespace) -> Iterable[tuple]:
    """A folder with a file for each task, as the official scorer reads it, or LLaVA's JSON Lines."""
    if args.answers.is_dir() or args.answers.suffix == ".txt":
        for path in sorted(args.answers.glob("*.txt")) if args.answers.is_dir() else [args.answers]:
            for where, (image, question, _, text) in read_lines(path, "image", "question", "label", "answer"):
                yield where, question_id(path.stem, image, question), text, None
    else:
        for where, row in score.read_records(args.answers):
            image, question = field(where, row, "question_id"), field(where, row, "prompt", "question")
            yield (
                where,
                question_id(image.partition("/")[0], image, question),
                field(where, row, "text", "answer"),
                None,
            )


def write(asked: list[Question], answers: list[str]) -> dict[str, str]:
    files: dict[str, str] = defaultdict(str)
    for question, text in zip(asked, answers):
        task, original, label = question.truth
        one_line = text.translate(str.maketrans("\t\r\n", "   "))
        files[f"answers.tasks/{task}.txt"] += f"{Path(question.image).name}\t{original}\t{label.title()}\t{one_line}\n"
    return files


def tally(args: Namespace, asked: list[Question], answers: list[str]) -> Iterable[dict]:
    seen: dict[str, list[bool]] = defaultdict(list)
    for question, word in zip(asked, map(parse, answers)):
        task, _, label = question.truth
        both = seen[question.image]
        both.append(word == label)
        row = counts.graded(word == label, task=task) | counts.yes_no(word)
        yield row | ({f"pairs {task}": 1, f"right pairs {task}": all(both)} if len(both) == 2 else {})


def metrics(total: Counter) -> dict:
    tasks = {
        task: accuracy + percent(total[f"right pairs {task}"], total[f"pairs {task}"])
        for task, accuracy in counts.accuracies(total, "task")["task"].items()
    }
    groups = {"perception": PERCEPTION, "cognition": COGNITION}
    sums = {name: sum(tasks.get(task, 0.0) for task in members) for name, members in groups.items()}
    return sums | {"tasks": tasks} | counts.yes_no_metrics(total)


BENCHMARK = Benchmark(questions, read, write, tally, metrics, images=lambda args: args.images or root(args))
