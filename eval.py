"""Measure hallucination with POPE, AMBER or CHAIR, from a model or from a file of answers.

    python eval.py pope --data DIR --images DIR --model M [--adapter RUN] --out DIR    # or under torchrun
    python eval.py pope --data DIR --answers FILE --out DIR

--data is the benchmark's own download. Each scorer follows the official one, quirks included, since published numbers
depend on them; unlike those, it joins answers to questions by id. extras/benchmarks has eight more.

Shapes: B rows, T tokens in a row, S questions still being answered, K the most of those in a row, V vocabulary.
"""

import argparse
import json
import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import score
import train
from score import InputError, field, read_json, say

# ---- Answering ----


class Query(NamedTuple):
    where: str
    image: str
    prompt: Any
    max_new_tokens: int
    sample: int = 0  # equal queries are answered once, so several samples need different numbers


def next_tokens(logits: Tensor, history: Tensor, penalty: float, temperature: float) -> Tensor:
    """Logits (S, V) and the tokens so far -> (S,). Qwen2.5-VL ships a repetition penalty, and `generate` applies it."""
    seen = logits.gather(1, history)
    logits = logits.scatter(1, history, torch.where(seen < 0, seen * penalty, seen / penalty))
    return torch.multinomial((logits / temperature).softmax(-1), 1)[:, 0] if temperature else logits.argmax(-1)


@torch.no_grad()
def generate(model: Any, turns: list[score.Turn], limits: list[int], stops: set[int], temperature: float) -> list[list]:
    """Continue every prompt on the shared row: an image is encoded, attended and cached once for all its questions.

    Each step appends one token for each unfinished question to its image's row, masked to see only its own branch.
    """
    from transformers import DynamicCache

    batch, cache, device = score.collate(turns), DynamicCache(), model.device
    inputs = score.model_inputs(model, batch)
    row, last = (x.to(device) for x in torch.unravel_index(batch.last, batch.end.shape))  # (S,) each
    hidden = model.base_model(**inputs, cache=cache, use_cache=True).last_hidden_state[row, last]  # (S, D)
    visible = inputs["attention_mask"][row, 0, last]  # (S, T)
    position = inputs["position_ids"][..., row, last]  # (S,), or (3, S) for Qwen
    longest = max(len(turn.prompt) for turn in turns)  # padding with a token of its own changes no penalty
    history = torch.tensor([turn.prompt + turn.prompt[:1] * (longest - len(turn.prompt)) for turn in turns]).to(device)
    penalty, rows = model.generation_config.repetition_penalty or 1.0, len(batch.end)
    answers: list[list] = [[] for _ in turns]
    live = list(range(len(turns)))
    while True:
        token = next_tokens(model.get_output_embeddings()(hidden).float(), history, penalty, temperature)  # (S,)
        for s, t in zip(live, token.tolist()):
            answers[s].append(t)
        keep = [i for i, s in enumerate(live) if answers[s][-1] not in stops and len(answers[s]) < limits[s]]
        if not keep:
            return answers
        live, token, position = [live[i] for i in keep], token[keep], position[..., keep] + 1
        history = torch.cat([history[keep], token[:, None]], dim=1)
        kept_rows, row = row[keep].unique(return_inverse=True)
        if len(kept_rows) < rows:  # some image is done with
            cache.batch_select_indices(kept_rows)
        slot = (row[:, None] == row).tril(-1).sum(dim=1)  # (S,) each question's place among its row's
        rows, width = len(kept_rows), int(slot.max()) + 1
        visible = torch.cat([visible[keep], F.one_hot(slot, width).bool()], dim=1)  # (S, T + K)

        # Slots without a question hold token 0, which sees everything and is seen by nothing.
        ids, mask = token.new_zeros(rows, width), visible.new_ones(rows, 1, width, visible.shape[1])
        positions = position.new_zeros(*position.shape[:-1], rows, width)
        ids[row, slot], mask[row, 0, slot], positions[..., row, slot] = token, visible, position
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        # Not cuDNN's attention: it plans anew for every length, which takes longer than three steps.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            hidden = model.base_model(**inputs, cache=cache, use_cache=True).last_hidden_state[row, slot]


def generate_alone(model: Any, turn: score.Turn, limit: int, stops: set[int], temperature: float) -> list:
    """For a model that cannot share a row."""
    inputs = score.model_inputs(model, score.collate([turn], max_shared=0))
    sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    ids = model.generate(
        **inputs, max_new_tokens=limit, eos_token_id=list(stops), do_sample=temperature > 0, **sampling
    )
    return ids[0, len(turn.prompt) :].tolist()


def encode_queries(encoder: score.Encoder, queries: list[Query]) -> SimpleNamespace:
    """Not a tuple: the DataLoader would look inside it, and pin a copy of an image's pixels for each question."""
    return SimpleNamespace(queries=queries, encoded=score.encode_items(encoder, queries)[0])


def answer_batch(model: Any, encoder: score.Encoder, temperature: float, seed: int, prepared: Any) -> list[dict]:
    queries, encoded = prepared.queries, prepared.encoded
    good = [(query, turns[0]) for query, turns in zip(queries, encoded) if not isinstance(turns, InputError)]
    turns = [turn for _, turn in good]
    limits = [min(query.max_new_tokens, encoder.max_length - len(turn.prompt)) for query, turn in good]
    eos = model.generation_config.eos_token_id
    stops = {encoder.end_of_turn, *(eos if isinstance(eos, list) else [eos])} - {None}
    torch.manual_seed(int(score.fingerprint(seed, [query[1:] for query in queries]), 16))  # the same after a resume
    if turns and all(len(turn.prompt) + limit <= encoder.max_shared for turn, limit in zip(turns, limits)):
        answers = generate(model, turns, limits, stops, temperature)
    else:
        answers = [generate_alone(model, turn, limit, stops, temperature) for turn, limit in zip(turns, limits)]
    texts = (encoder.processor.tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in answers)
    return [{"error": str(turns)} if isinstance(turns, InputError) else {"text": next(texts)} for turns in encoded]


def answer(
    model: Any, encoder: score.Encoder, queries: list[Query], folder: Path, args: Any, temperature: float = 0.0
) -> list[str]:
    """The answers, on rank 0. They go into `folder` as they come, so a stopped run resumes."""
    compute = partial(answer_batch, model, encoder, temperature, args.seed)
    results = score.work_through(queries, partial(encode_queries, encoder), compute, folder, args)
    faults = [f"{query.where}: {result['error']}" for query, result in zip(queries, results) if "error" in result]
    score.refuse_rows(faults, "; the other answers are kept, so mend these and run again")
    return [result["text"] for result in results]


def model_flags(description: str | None) -> argparse.ArgumentParser:
    parser = score.shared_flags(description, micro_batch_size=16)
    add = parser.add_argument
    add("--adapter", type=Path, help="a run folder or checkpoint; it names the default model and image settings")
    add("--max-new-tokens", type=score.positive, help="default: the benchmark's own")
    add("--seed", type=int, default=0, help="for sampling, and for CHAIR's choice of images (%(default)s)")
    return parser


def choose_model(args: argparse.Namespace) -> dict:
    """Fill in what the run folder knows, and return the settings that decide an answer. Loads nothing."""
    if args.adapter and not (args.adapter / train.ADAPTER).exists():
        whole = "; it is a whole model, for --model" * (args.adapter / "config.json").exists()
        raise InputError(f"there is no {args.adapter / train.ADAPTER}{whole}")
    trained = score.read_settings(args.adapter or Path(args.model or score.DEFAULT_MODEL))
    if args.adapter:
        config = read_json(path := args.adapter / "adapter_config.json")
        trained["model"] = trained.get("model") or field(path, config, "base_model_name_or_path")
    args.model = args.model or trained.get("model") or score.DEFAULT_MODEL
    args.max_tiles = args.max_tiles or trained.get("max_tiles")
    for key in ["model", "max_tiles"] if args.adapter else []:
        if key in trained and trained[key] != getattr(args, key):
            say(f"note: {args.adapter} was trained with {key} {trained[key]}, and runs here with {getattr(args, key)}")
    settings = {key: getattr(args, key) for key in ("model", "max_tiles", "max_length", "dtype", "max_new_tokens")}
    return settings | {"adapter_hash": args.adapter and score.file_hash(args.adapter / train.ADAPTER)}


def load_policy(args: argparse.Namespace, queries: list[Query]) -> tuple[Any, score.Encoder, dict]:
    """(the model with its adapter, the encoder, what identifies the base model)."""
    model, encoder = score.load_model(args, score.start_ranks())
    encoder, described = score.check_model(model, encoder, queries), score.describe_model(model, encoder)
    if args.adapter:
        train.load_adapter(model, args.adapter)
    return model, encoder, described


# ---- What every benchmark shares ----

SHORT = "\nAnswer the question using a single word or phrase."  # LLaVA-1.5's suffix, behind the published numbers


class Question(NamedTuple):
    id: Any
    image: str  # under --images
    prompt: str
    truth: Any
    max_new_tokens: int = 128


class Benchmark(NamedTuple):
    """Every metric is a function of summed counts, which lets extras.compare resample images."""

    questions: Callable[[argparse.Namespace], list[Question]]
    read: Callable[[argparse.Namespace], Iterable[tuple]]  # -> (where, id, answer, the question as asked or None)
    write: Callable[[list[Question], list[str]], dict[str, str]]  # -> {"answers.*": text}, for the official scorer
    tally: Callable[[argparse.Namespace, list[Question], list[str]], Iterable[dict]]  # -> counts for each question
    metrics: Callable[[Counter], dict]
    flags: Callable[[argparse.ArgumentParser], object] = lambda parser: None
    images: Callable[[argparse.Namespace], Any] = lambda args: args.images  # the folder; some downloads bring theirs


def read_words(path: Path) -> str:
    """A word list. One that failed to download would match nothing, and pass for a perfect score."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    if not text.lstrip()[:1].isalpha() or "\0" in text:
        raise InputError(f"{path}: expected a list of words, found {text[:40]!r}")
    return text


def read_answers(path: Path, ids: tuple[str, ...], texts: tuple[str, ...]) -> Iterable[tuple]:
    for where, row in score.read_records(path):
        asked = row.get("prompt", row.get("question"))
        yield where, field(where, row, *ids, kind=int | str), field(where, row, *texts), asked


def json_lines(rows: Iterable[dict]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else 0.0


def first_word(text: str) -> str | None:
    """'Yes' or 'No' if the answer's first run of letters is one of them."""
    word = re.search(r"[^\W\d_]+", text)
    return word[0].title() if word and word[0].lower() in ("yes", "no") else None


def find_image(folder: str, name: str) -> str | None:
    """COCO 2017 holds the photos of 2014 under names without the prefix, so either serves."""
    paths = (os.path.join(folder, n) for n in (name, re.sub(r"^COCO_[a-z]+20\d\d_", "", name)))
    return next(filter(os.path.isfile, paths), None)


def refuse_ids(path: object, faults: dict[str, list]) -> None:
    examples = {kind: ", ".join(map(str, ids[:5])) + ", ..." * (len(ids) > 5) for kind, ids in faults.items() if ids}
    if examples:
        raise InputError(f"{path} has " + "; ".join(f"{len(faults[k])} {k}: {ids}" for k, ids in examples.items()))


def join(questions: list[Question], given: Iterable[tuple], path: Path, subset: bool) -> dict[str, Any]:
    """Each question's answer, by id. The official scorers go by position, and never notice a missing line."""
    # Other people's files have other suffixes and templates, so only a question's first line must be there.
    openings = {str(q.id): " ".join(q.prompt.partition("\n")[0].lower().split()) for q in questions}
    answers, faults = {}, defaultdict(list)
    for where, key, text, asked in given:
        example = f"{key} ({where.removeprefix(str(path)).lstrip(',/ ')})"
        if str(key) not in openings:
            faults["unknown ids"].append(example)
        elif str(key) in answers:
            faults["duplicate ids"].append(example)
        elif isinstance(asked, str) and openings[str(key)] not in " ".join(asked.lower().split()):
            faults["answers to other questions than --data's (another revision?)"].append(example)
        answers[str(key)] = text
    if not (subset and answers):
        faults["missing ids (--subset scores the others)"] = [key for key in openings if key not in answers]
    refuse_ids(path, faults)
    return answers


# ---- POPE: yes/no questions about objects ----

POPE_OFFSETS = {"adversarial": 0, "random": 10_000_000, "popular": 20_000_000}  # LLaVA's way to merge the files' ids


def pope_files(args: argparse.Namespace) -> dict[str, Path]:
    pattern = f"{args.source or '*'}_pope_*.json"
    paths = [args.data] if args.data.is_file() else sorted(args.data.glob(pattern))
    paths = [path for path in paths if path.name.startswith("coco_pope_")] or paths
    files = {split: path for path in paths for split in POPE_OFFSETS if split in path.name}
    if not paths or len(files) < len(paths):
        raise InputError(f"{args.data}: expected one {pattern} for each of {', '.join(POPE_OFFSETS)}; see --source")
    return files


def pope_questions(args: argparse.Namespace) -> list[Question]:
    questions = []
    for split, path in pope_files(args).items():
        for where, row in score.read_records(path):
            if (label := field(where, row, "label").strip().lower()) not in ("yes", "no"):
                raise InputError(f"{where}: 'label' must be yes or no")
            key = POPE_OFFSETS[split] + field(where, row, "question_id", kind=int)
            prompt = field(where, row, "text") + SHORT
            questions.append(Question(key, field(where, row, "image"), prompt, (split, label == "yes")))
    return questions


def pope_read(args: argparse.Namespace) -> Iterable[tuple]:
    split, *others = pope_files(args)
    for where, key, text, asked in read_answers(args.answers, ("question_id",), ("answer", "text")):
        own = not others and str(key).isdecimal() and int(key) < 10_000_000  # with one file, its own ids serve too
        yield where, int(key) + POPE_OFFSETS[split] if own else key, text, asked


def llava_answers(questions: list[Question], answers: list[str]) -> dict[str, str]:
    rows = ({"question_id": q.id, "prompt": q.prompt, "text": a, "answer": a} for q, a in zip(questions, answers))
    return {"answers.jsonl": json_lines(rows)}  # LLaVA's scorers read "text", POPE's reads "answer"


def pope_says_yes(text: str) -> bool:
    """The official rule. Whatever it does not take for no is yes, even 'NO', 'No!' and an empty answer."""
    return not {"No", "no", "not"} & set(text.partition(".")[0].replace(",", "").split(" "))


def pope_tally(args: argparse.Namespace, questions: list[Question], answers: list[str]) -> Iterable[dict]:
    for question, text in zip(questions, answers):
        (split, label), yes = question.truth, pope_says_yes(text)
        outcome = ("t" if yes == label else "f") + ("p" if yes else "n")
        yield {f"{split} {outcome}": 1, "yes": yes, "unparsed": first_word(text) != ("Yes" if yes else "No")}


def pope_metrics(total: Counter) -> dict:
    splits = {}
    for split in POPE_OFFSETS:
        tp, fp, tn, fn = counts = [total[f"{split} {outcome}"] for outcome in ("tp", "fp", "tn", "fn")]
        if sum(counts):
            splits[split] = {
                "f1": percent(2 * tp, 2 * tp + fp + fn),
                "accuracy": percent(tp + tn, sum(counts)),
                "precision": percent(tp, tp + fp),
                "recall": percent(tp, tp + fn),
                "yes_ratio": percent(tp + fp, sum(counts)),
            } | {"tp": tp, "fp": fp, "tn": tn, "fn": fn}
    f1 = sum(split["f1"] for split in splits.values()) / len(splits)  # the headline is a mean over the splits
    return {"f1": f1, "yes_ratio": percent(total["yes"], total["questions"]), "unparsed": total["unparsed"], **splits}


def pope_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--source", help="coco, aokvqa or gqa, where --data has several (coco)")


# ---- AMBER: descriptions, and yes/no questions about existence, attributes and relations ----

AMBER_SIMILAR = (  # all pairs of AMBER's words whose cosine is above 0.8 in spaCy's en_core_web_lg 3.8.0
    "bathtub-tub bicycle-bike blueberry-strawberry boy-girl bracelet-earrings bracelet-necklace broccoli-cabbage "
    "cash-money cat-dog couch-sofa earrings-necklace football-soccer fridge-refrigerator laptop-notebook "
    "motorbike-motorcycle"
)


def amber_labels(args: argparse.Namespace) -> dict[str, dict | None]:
    """Each id's annotation, or None if it belongs to the other --task."""
    labels = {}
    for where, row in score.read_records(args.data / "annotations.json"):
        task = "generative" if field(where, row, "type") == "generative" else "discriminative"
        for name in ["truth", "hallu"] if task == "generative" else ["truth"]:
            field(where, row, name, kind=list if task == "generative" else str)
        if task == "discriminative" and row["truth"] not in ("yes", "no"):
            raise InputError(f"{where}: 'truth' must be yes or no, in lower case")
        labels[str(field(where, row, "id", kind=int))] = row if args.task in ("all", task) else None
    return labels


def amber_questions(args: argparse.Namespace) -> list[Question]:
    labels, questions = amber_labels(args), []
    for where, row in score.read_records(args.data / "query" / "query_all.json"):
        if (key := str(field(where, row, "id", kind=int))) not in labels:
            raise InputError(f"{where}: annotations.json has no id {key}")
        if label := labels[key]:  # AMBER prescribes no lengths. A yes/no answer counts by its first word alone.
            limit = 512 if label["type"] == "generative" else 16
            questions.append(Question(row["id"], field(where, row, "image"), field(where, row, "query"), label, limit))
    if args.task != "discriminative":  # fail now, not after hours of answering
        amber_words(args.data), nltk_tools()
    return questions


def amber_read(args: argparse.Namespace) -> list[tuple]:
    labels = amber_labels(args)
    given = read_answers(args.answers, ("id", "question_id"), ("full_response", "response", "text"))
    return [row for row in given if labels.get(str(row[1]), True)]  # an unknown id stays, to be refused


def amber_answers(questions: list[Question], answers: list[str]) -> dict[str, str]:
    reduced = [a if q.truth["type"] == "generative" else first_word(a) or a for q, a in zip(questions, answers)]
    rows = [{"id": q.id, "response": short, "full_response": a} for q, short, a in zip(questions, reduced, answers)]
    return {"answers.json": json.dumps(rows, indent=0)}


@cache
def nltk_tools() -> tuple[Callable, Callable, Callable]:
    """(tokenize, tag, lemmatize). Without NLTK's tagger AMBER's Hal is off by up to 5 points, so it is a must."""
    try:
        import nltk

        tag, lemmatize = nltk.PerceptronTagger().tag, cache(nltk.WordNetLemmatizer().lemmatize)
        lemmatize(nltk.sent_tokenize("dogs")[0])  # their data is loaded at the first call
    except (ImportError, LookupError) as error:
        raise InputError(
            "this score needs NLTK and its data (amber --task discriminative does not): pip install nltk && python -m "
            "nltk.downloader punkt punkt_tab averaged_perceptron_tagger averaged_perceptron_tagger_eng wordnet"
        ) from error
    # Published scores come from NLTK 3.8.1. Later ones find other nouns, since they also split after an opening ', at
    # dashes and before an 's that ends a line, and end sentences at curly quotes. Take those rules back.
    words, curly, hidden = nltk.NLTKWordTokenizer(), "‘’“”«»", "\ue000\ue001\ue002\ue003\ue004\ue005"
    words.STARTING_QUOTES = [*words.STARTING_QUOTES[:4], (re.compile(r"(?i)'([^\Wmtsdn])\b"), r"' \1")]
    words.PUNCTUATION = [rule for rule in words.PUNCTUATION if not rule[0].search("\N{EM DASH}")]
    words.ENDING_QUOTES = [rule for rule in words.ENDING_QUOTES if not rule[0].search("\n")]

    def tokenize(text: str) -> list[str]:
        sentences = nltk.sent_tokenize(text.translate(str.maketrans(curly, hidden)))
        return [word for part in sentences for word in words.tokenize(part.translate(str.maketrans(hidden, curly)))]

    return tokenize, tag, lemmatize


def amber_words(data: Path) -> tuple[dict[str, list[str]], set[str]]:
    """(each object's other names, the words that are never hallucinated)."""
    return read_json(data / "relation.json"), set(read_words(data / "safe_words.txt").split())


def amber_nouns(text: str, names: dict[str, list[str]]) -> list[str]:
    """The lemmas of what NLTK tags as a noun, if AMBER knows them. Case is kept, so 'Dog' is lost."""
    (tokenize, tag, lemmatize), vocabulary = nltk_tools(), set(names).union(*names.values())
    nouns = [lemmatize(word) for word, kind in tag(tokenize(text)) if kind.startswith("NN")]
    return [noun for noun in nouns if noun in vocabulary]


def amber_tally_nouns(nouns: list[str], label: dict, names: dict[str, list[str]], safe: set[str]) -> dict:
    """One description. `truth` objects are in the image; `hallu` objects are not, but are likely to be imagined."""

    def find(noun: str, objects: list[str], similar: bool) -> set[int]:
        """The first object that the noun names. Other names come before the objects' own."""
        candidates = [(name, i) for i, word in enumerate(objects) for name in names.get(word, [])]
        candidates += [(word, i) for i, word in enumerate(objects)]
        words = {noun}.union(*(pair for pair in pairs if similar and noun in pair))
        return set([i for name, i in candidates if name in words][:1])

    pairs = [pair.split("-") for pair in AMBER_SIMILAR.split()]
    covered, imagined, wrong = set(), set(), 0
    for noun in nouns:
        if noun in safe:
            continue
        if not (found := find(noun, label["truth"], similar=False)):
            imagined |= find(noun, label["hallu"], similar=False) | find(noun, label["hallu"], similar=True)
            found = find(noun, label["truth"], similar=True)
        covered |= found
        wrong += not found
    counts = {"descriptions": 1, "clean": not wrong, "nouns": len(nouns), "wrong": wrong, "covered": len(covered)}
    return counts | {"truth": len(label["truth"]), "imagined": len(imagined), "hallu": len(label["hallu"])}


def amber_tally(args: argparse.Namespace, questions: list[Question], answers: list[str]) -> Iterable[dict]:
    names, safe = amber_words(args.data) if args.task != "discriminative" else ({}, set())
    for question, text in zip(questions, answers):
        kind, no = question.truth["type"], question.truth["truth"] == "no"
        if kind == "generative":
            counts = amber_tally_nouns(amber_nouns(text, names), question.truth, names, safe)
            yield counts | {"description words": len(text.split())}
            continue
        word = first_word(text)  # the official scorer takes only the exact strings, and gives a sentence 0
        groups = ["attribute", kind.split("-")[-1]] if "attribute" in kind else ["relation"]
        groups = ["overall", *(["existence"] if kind == "discriminative-hallucination" else groups)]
        right = word == ("No" if no else "Yes")
        counts = {"asked": 1, "right": right, "no": no, "said no": word == "No", "right no": right and no}
        grouped = {f"{group} {name}": n for group in groups for name, n in counts.items()}
        yield grouped | {"yes": word == "Yes", "unparsed": word is None}


def amber_metrics(total: Counter) -> dict:
    def rate(part: str, whole: str, start: float = 0.001) -> float:  # the official denominators start above 0
        return round(total[part] / (total[whole] + start) * 100, 1)

    metrics: dict[str, Any] = {}
    if total["descriptions"]:
        hal = round(100 - total["clean"] / (total["descriptions"] + 0.001) * 100, 1)
        metrics = {"chair": rate("wrong", "nouns"), "cover": rate("covered", "truth"), "hal": hal}
        metrics["cog"] = rate("imagined", "hallu")
        metrics["description_words"] = total["description words"] / total["descriptions"]
    for group in "overall", "existence", "attribute", "state", "number", "action", "relation":
        if total[f"{group} asked"]:
            start, epsilon = 0.003 if group == "attribute" else 0.001, 0.001 if group == "existence" else 0.0001
            # No is the positive class, and F1 comes from the rounded precision and recall.
            p, r = (rate(f"{group} right no", f"{group} {whole}", start) for whole in ("said no", "no"))
            f1 = round(2 * (p / 100) * (r / 100) / (p / 100 + r / 100 + epsilon) * 100, 1)
            accuracy = rate(f"{group} right", f"{group} asked", start)
            metrics[group] = {"f1": f1, "accuracy": accuracy, "precision": p, "recall": r}
    if "overall" in metrics:
        yes_ratio = percent(total["yes"], total["overall asked"])
        metrics |= {"f1": metrics["overall"]["f1"], "yes_ratio": yes_ratio, "unparsed": total["unparsed"]}
    return metrics


def amber_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--task", choices=["all", "generative", "discriminative"], default="all")


# ---- CHAIR: COCO objects that a description names and the image lacks ----

COCO_IMAGE = "COCO_val2014_{:0>12}.jpg"
CHAIR_PHRASES = (  # two words that count as one; some, such as "train track", only hide an object's name
    "motor bike,motor cycle,air plane,traffic light,street light,traffic signal,stop light,fire hydrant,stop sign,"
    "parking meter,suit case,sports ball,baseball bat,baseball glove,tennis racket,wine glass,hot dog,cell phone,"
    "mobile phone,teddy bear,hair drier,potted plant,laptop computer,home plate,train track"
)
CHAIR_ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub"
CHAIR_SINGULARS = (  # irregular plurals, then what the original's `pattern` library damages: it never finds "bus"
    "men:man women:woman children:child people:person mice:mouse geese:goose oxen:ox policemen:policeman "
    "gentlemen:gentleman servicemen:serviceman grandchildren:grandchild knives:knife skies:sky skis:ski "
    "airbus:airbu bus:bu canoes:cano collies:collies doggies:doggies glass:glas magpies:magpy minibus:minibu "
    "sports:sport tennis:tenni thieves:thieve ties:ty"
)


def chair_mentions(words: list[str], classes: dict[str, str], phrases: dict[str, str]) -> list[str]:
    """A text's words, in the singular -> the COCO class of each object that they name, repeats kept."""
    merged, i = [], 0
    while i < len(words):
        pair = " ".join(words[i : i + 2])
        merged.append(phrases.get(pair, words[i]))
        i += 2 if pair in phrases else 1
    return [classes[word] for word in merged if word in classes and not (word == "seat" and "toilet" in merged)]


def chair_tables(synonyms: Path) -> tuple[dict[str, str], dict[str, str]]:
    """(each name's class, what each two-word phrase stands for)."""
    # Entries are neither trimmed nor lowercased, as in the original, so a few never match.
    lines = [line.strip().split(", ") for line in read_words(synonyms).splitlines() if line.strip()]
    phrases = {phrase: phrase for phrase in CHAIR_PHRASES.split(",")} | {"wine glas": "wine glass", "bow tie": "tie"}
    phrases |= {f"{age} {animal}": animal for age in ("baby", "adult") for animal in CHAIR_ANIMALS.split()}
    phrases |= {"passenger jet": "jet", "passenger train": "train", "toilet seat": "toilet"}
    return {name: names[0] for names in lines for name in names}, phrases


def chair_rules(data: Path) -> Callable[[str], list[str]]:
    """A function from a text to its mentions, by the original's word rules but without its two libraries."""
    classes, phrases = chair_tables(data / "synonyms.txt")
    known = {word for name in [*classes, *phrases] for word in name.split()}
    special = dict(pair.split(":") for pair in CHAIR_SINGULARS.split())

    @cache
    def singular(word: str) -> str:
        endings = ("", ""), ("s", ""), ("ies", "y"), ("es", ""), ("ves", "f"), ("ves", "fe")
        forms = (word.removesuffix(plural) + ending for plural, ending in endings if word.endswith(plural))
        return special.get(word) or next((form for form in forms if form in known), word)

    tokenize = re.compile(r"\w+(?:[-/]\w+)*|[^\w\s]").findall  # punctuation stays, since it separates phrases
    return lambda text: chair_mentions([singular(word) for word in tokenize(text.lower())], classes, phrases)


def chair_truth(data: Path, mentions: Callable, choose: Callable[[list[str]], list[str]]) -> dict[str, list[str]]:
    """The classes in each image whose id `choose` picks. What its reference captions mention counts as present."""
    if (path := data / "gt_objects.json").exists():
        truth = read_json(path)
        return {key: sorted(set(field(path, truth, key, kind=list))) for key in choose(list(truth)) if key in truth}
    objects, captions = defaultdict(set), defaultdict(list)
    for path in sorted([*data.glob("instances_*.json"), *data.glob("annotations/instances_*.json")]):
        try:
            instances = read_json(path)
            names = {category["id"]: category["name"] for category in instances["categories"]}
            for row in instances["annotations"]:
                objects[str(row["image_id"])].add(str(names[row["category_id"]]))
            for row in read_json(path := path.with_name(path.name.replace("instances", "captions")))["annotations"]:
                captions[str(row["image_id"])].append(field(path, row, "caption"))
        except (KeyError, TypeError) as error:
            raise InputError(f"{path} is not in COCO's layout: {error!r}") from error
    if not (known := objects.keys() | captions.keys()):
        raise InputError(f"{data} has neither gt_objects.json nor COCO's instances_*.json and captions_*.json")
    return {key: sorted(objects[key].union(*map(mentions, captions[key]))) for key in choose([*known]) if key in known}


def chair_read(args: argparse.Namespace) -> Iterable[tuple]:
    for where, key, text, _ in read_answers(args.answers, ("image_id",), ("caption", "text", "answer")):
        yield where, str(key).lstrip("0") or "0", text, None  # any prompt may have asked for a description


def chair_questions(args: argparse.Namespace) -> list[Question]:
    """CHAIR has no list of images: take those that were answered, or a seeded sample of those in --images."""

    def choose(known: list[str]) -> list[str]:
        if args.answers:
            return sorted(row[1] for row in chair_read(args))
        ids = sorted(key for key in known if find_image(args.images or "", COCO_IMAGE.format(key)))
        if 0 < len(ids) < args.count:
            say(f"note: only {len(ids)} photos in --images have annotations, so the score is not over {args.count}")
        return sorted(random.Random(args.seed).sample(ids, min(args.count, len(ids))))

    truth = chair_truth(args.data, chair_rules(args.data), choose)
    return [Question(int(key), COCO_IMAGE.format(key), args.prompt, present, 512) for key, present in truth.items()]


def chair_answers(questions: list[Question], answers: list[str]) -> dict[str, str]:
    rows = ({"image_id": q.id, "prompt": q.prompt, "caption": a} for q, a in zip(questions, answers))
    return {"answers.jsonl": json_lines(rows)}


def chair_tally_objects(named: list[str], present: list[str]) -> dict:
    wrong = sum(name not in present for name in named)
    found = len(set(named) & set(present))
    return {"mentions": len(named), "wrong": wrong, "any wrong": wrong > 0, "found": found, "present": len(present)}


def chair_tally(args: argparse.Namespace, questions: list[Question], answers: list[str]) -> Iterable[dict]:
    mentions = chair_rules(args.data)
    return [chair_tally_objects(mentions(text), question.truth) for question, text in zip(questions, answers)]


def chair_metrics(total: Counter) -> dict:
    return {
        "chair_s": percent(total["any wrong"], total["questions"]),  # of whole descriptions, despite the s
        "chair_i": percent(total["wrong"], total["mentions"]),
        "recall": percent(total["found"], total["present"]),
    }


def chair_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--count", type=score.positive, default=500, help="images to describe (%(default)s)")
    parser.add_argument("--prompt", default="Please describe this image in detail.", help="default: %(default)s")


# ---- The run ----

BENCHMARKS = {
    "pope": Benchmark(pope_questions, pope_read, llava_answers, pope_tally, pope_metrics, pope_flags),
    "amber": Benchmark(amber_questions, amber_read, amber_answers, amber_tally, amber_metrics, amber_flags),
    "chair": Benchmark(chair_questions, chair_read, chair_answers, chair_tally, chair_metrics, chair_flags),
}
EVAL_FILES = ["answers.*", "journal-*", "counts.jsonl", "metrics.json", "settings.json"]


def ask_model(args: argparse.Namespace, questions: list[Question], settings: dict) -> dict[str, str]:
    paths = {name: find_image(args.images, name) for name in dict.fromkeys(q.image for q in questions)}
    if not (args.subset and any(paths.values())):
        refuse_ids(args.images, {"missing images (--subset goes on without)": [n for n in paths if not paths[n]]})
    asked = [(q, path) for q in questions if (path := paths[q.image])]
    queries = [Query(f"id {q.id}", path, q.prompt, args.max_new_tokens or q.max_new_tokens) for q, path in asked]
    settings |= choose_model(args) | {"queries": score.fingerprint(queries), "first_prompt": queries[0].prompt}
    settings["token_limits"] = sorted({query.max_new_tokens for query in queries})
    train.check_folder(args.out, EVAL_FILES, settings, args.overwrite)
    model, encoder, described = load_policy(args, queries)
    train.claim(args.out, EVAL_FILES, settings | described, args.overwrite, vars(args))
    return {str(q.id): text for (q, _), text in zip(asked, answer(model, encoder, queries, args.out, args))}


def all_metrics(benchmark: Benchmark, total: Counter) -> dict:
    """With the answers' length, since shorter answers alone lower most hallucination rates."""
    return benchmark.metrics(total) | {"answer_words": total["words"] / total["questions"] if total["words"] else None}


def report(benchmark: Benchmark, args: argparse.Namespace, questions: list[Question], by_id: dict[str, str]) -> None:
    asked = [question for question in questions if str(question.id) in by_id]
    answers = [by_id[str(question.id)] for question in asked]
    for name, text in benchmark.write(asked, answers).items():
        score.write_whole(args.out / name, [text])
    total: Counter = Counter()
    images: dict[str, dict] = {}
    for question, text, counts in zip(asked, answers, benchmark.tally(args, asked, answers), strict=True):
        counts = {key: n + 0 for key, n in counts.items()} | {"questions": 1, "words": len(text.split())}  # True is 1
        image = images.setdefault(question.image, {"image": question.image, "asked": "", "counts": Counter()})
        image["asked"] = score.fingerprint(image["asked"], question)  # extras.compare pairs only equal questions
        image["counts"].update(counts)
        total.update(counts)
    metrics = all_metrics(benchmark, total) | {"questions": len(asked), "subset": len(asked) < len(questions)}
    score.write_whole(args.out / "counts.jsonl", [json_lines(images.values())])
    score.write_whole(args.out / "metrics.json", [json.dumps(metrics, indent=2) + "\n"])
    for key, value in json.loads(json.dumps(metrics), parse_float=lambda text: round(float(text), 2)).items():
        say(f"{key:24} {'  '.join(f'{k} {v}' for k, v in value.items()) if isinstance(value, dict) else value}")
    say(f"wrote {args.out / 'metrics.json'}")


def main(argv: list[str] | None = None, benchmarks: dict[str, Benchmark] = BENCHMARKS, about: Any = __doc__) -> None:
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="benchmark", required=True)
    for name, benchmark in benchmarks.items():
        command = commands.add_parser(name, parents=[model_flags(None)], add_help=False)
        command.add_argument("--data", type=Path, required=True, help="the benchmark's download")
        command.add_argument("--answers", type=Path, help="score this file, with no model and no images")
        command.add_argument("--out", type=Path, required=True, help="the folder for the answers and metrics.json")
        command.add_argument("--subset", action="store_true", help="score only what has an answer, or an image")
        benchmark.flags(command)
    args = parser.parse_args(argv)
    if args.answers and (args.model or args.adapter):
        parser.error("give either a file to score, or --model or --adapter")
    if args.answers and args.answers.resolve() in args.out.resolve().glob("answers.*"):
        parser.error("the answers that go into --out would replace --answers; choose another --out")

    benchmark = benchmarks[args.benchmark]
    questions = benchmark.questions(args)
    refuse_ids(args.data, {"duplicate ids": [key for key, n in Counter(q.id for q in questions).items() if n > 1]})
    by_id = join(questions, benchmark.read(args), args.answers, args.subset) if args.answers else {}
    score.start_ranks()
    if not (args.answers or (images := benchmark.images(args))):
        parser.error("give either --answers, or --images with --model or --adapter")
    if not questions:
        raise InputError(f"{args.data} has no questions about {args.answers or images}")
    settings = {"benchmark": args.benchmark, "questions": score.fingerprint(questions)}
    if args.answers:
        train.claim(args.out, EVAL_FILES, settings | {"given": score.fingerprint(by_id)}, args.overwrite, vars(args))
    else:
        args.images = os.path.abspath(images)
        by_id = ask_model(args, questions, settings)
    if score.rank_and_world()[0] == 0:
        report(benchmark, args, questions, by_id)


if __name__ == "__main__":
    score.run(main)
