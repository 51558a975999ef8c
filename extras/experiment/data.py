"""The experiment's data: a split by photo, questions about each part, and model-made, rule-labelled pairs."""

import json
import random
import re
from collections import Counter
from collections.abc import Callable
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

import eval as evaluation
import score
from score import InputError, field

DESCRIBE = "Please describe this image in detail."


class Photo(NamedTuple):
    id: int
    source: Path
    objects: list[str]

    @property
    def name(self) -> str:
        return evaluation.COCO_IMAGE.format(self.id)  # the name under which eval.py looks for it


def read_photos(path: Path, chair: Path) -> list[Photo]:
    """Rows of `image` and `objects`. As in CHAIR, what a row's `captions` mention counts as present too."""
    classes = set(evaluation.chair_tables(synonyms := chair / "synonyms.txt")[0].values())
    mentions, partial, faults = evaluation.chair_rules(chair), 0, []
    photos: list[Photo] = []
    seen: dict[str, str] = {}
    for where, row in score.read_records(path):
        if row.get("complete") is False:  # an object that its list leaves out would count as invented
            partial += 1
            continue
        source, objects = path.parent / field(where, row, "image"), field(where, row, "objects", kind=list)
        captions = field(where, row, "captions", kind=list) if row.get("captions") else []
        objects = [str(name).strip().lower() for name in objects]
        if unknown := [name for name in objects if name not in classes]:
            faults.append(f"{where}: no line of {synonyms} starts with '{unknown[0]}'")
        elif not source.is_file():
            faults.append(f"{where}: missing image {source}")
        elif (first := seen.setdefault(score.file_hash(source), where)) != where:
            faults.append(f"{where}: the same photo as {first}, so it could be in two parts of the split")
        photos.append(Photo(len(photos) + 1, source, sorted(set(objects).union(*map(mentions, map(str, captions))))))
    score.refuse_rows(faults)
    if len(photos) < 12:
        raise InputError(f"{path} has {len(photos)} usable photos; the split needs at least 12")
    score.say(f"{len(photos)} photos; {partial} more are left out, since their lists are not complete")
    return photos


def split(photos: list[Photo]) -> dict[str, list[Photo]]:
    """A third to test on, a sixth to choose the recipe on, and half to make pairs from. No flag moves it."""
    order, n = random.Random(0).sample(photos, len(photos)), len(photos)
    return {"test": order[: n // 3], "validation": order[n // 3 : n // 2], "train": order[n // 2 :]}


def yes_no_questions(photo: Photo, training: list[Photo], count: int) -> list[tuple[str, bool]]:
    """Up to `count` present objects, and as many absent ones that often go with them, as in adversarial POPE."""
    present = random.Random(photo.id).sample(photo.objects, min(count, len(photo.objects)))
    company: Counter = Counter()
    for other in training:
        company.update(dict.fromkeys(other.objects, len(set(other.objects) & set(photo.objects))))
    absent = [name for name, _ in company.most_common() if name not in photo.objects][: len(present)]
    return [(f"Is there {'an' if n[0] in 'aeiou' else 'a'} {n} in the image?", n in present) for n in present + absent]


def write_part(folder: Path, photos: list[Photo], training: list[Photo], chair: Path) -> None:
    """A folder that serves as --data and --images for `eval.py chair` and `eval.py pope`."""
    for photo in photos:
        if not (folder / photo.name).exists():
            score.write_whole(folder / photo.name, [photo.source.read_bytes()])
    score.write_whole(folder / "synonyms.txt", [(chair / "synonyms.txt").read_bytes()])
    score.write_whole(folder / "gt_objects.json", [json.dumps({photo.id: photo.objects for photo in photos})])
    asked = [(photo, *question) for photo in photos for question in yes_no_questions(photo, training, 3)]
    rows = (
        {"question_id": i, "image": photo.name, "text": text, "label": "yes" if there else "no"}
        for i, (photo, text, there) in enumerate(asked, start=1)
    )
    score.write_whole(folder / "coco_pope_adversarial.json", [evaluation.json_lines(rows)])


def sentences(text: str) -> list[str]:
    """Each with the white space before it. One that the token limit cut is dropped, and a list's "1." ends none."""
    return re.findall(r"(?s).*?[^\d\s][.!?](?=\s|$)", text)


def description_pairs(texts: list[str], present: list[str], mentions: Callable, bonus: float) -> list[tuple[str, str]]:
    """(chosen, rejected) from one photo's descriptions, the best first.

    The rejected one ends at its first sentence that invents an object. In the chosen one, a sentence from another
    description stands there, which invents none and names at least as many true ones: saying less never wins. Two
    whole descriptions would differ in nearly every token, and the one or two that matter would be lost among them.
    So the best stand-in is the most alike, from 0 to 1, with a `bonus` for each true object that it adds.
    """
    truth, descriptions = set(present), [sentences(text) for text in texts]
    clean = [(i > 0, s) for parts in descriptions for i, s in enumerate(parts) if set(mentions(s)) <= truth]
    pairs: dict[tuple[str, str], float] = {}
    for parts in descriptions:
        if (i := next((i for i, s in enumerate(parts) if set(mentions(s)) - truth), None)) is None:
            continue
        opening, wrong, merit = "".join(parts[:i]), parts[i], {}
        used = opening + "".join(chosen for chosen, _ in pairs)
        for later, sentence in clean:
            added = len(truth & set(mentions(opening + sentence))) - len(truth & set(mentions(opening + wrong)))
            if added >= 0 and later == (i > 0) and sentence not in used:  # only an opening replaces an opening
                merit[sentence] = SequenceMatcher(None, sentence.split(), wrong.split()).ratio() + bonus * added
        if merit:
            pairs[opening + max(merit, key=merit.__getitem__), opening + wrong] = max(merit.values())
    return sorted(pairs, key=lambda pair: -pairs[pair])


def make_pairs(photos: list[Photo], samples: Path, rank: Callable, per_photo: int, yes_no: int) -> list[dict]:
    """Up to `per_photo` pairs of descriptions for each photo, and a yes and a no question about the first `yes_no`."""
    texts: dict[str, list[str]] = {photo.name: [] for photo in photos}
    for _, row in score.read_records(samples):
        texts[row["image"]].append(row["answer"])
    rows = []
    for i, photo in enumerate(photos):
        ranked = rank(texts[photo.name], photo.objects)[:per_photo]
        pairs = [("description", DESCRIBE, *pair) for pair in ranked]
        for text, there in yes_no_questions(photo, photos, 1) if i < yes_no else []:
            pairs.append(("yes/no", text + evaluation.SHORT, *(("Yes.", "No.") if there else ("No.", "Yes."))))
        rows += [{"image": photo.name} | dict(zip(("kind", "prompt", "chosen", "rejected"), pair)) for pair in pairs]
    return rows
