"""One function a layout: a record as it was published -> its image, its prompt and its pairs.

Each follows the loader that came with the data. It takes the keys that it uses out of the row; the rest pass through.
"""

import itertools
import json
import math
import os
import random
import re
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import score
from score import InputError

MARKER = "<image>"
ROLES = {"human": "user", "gpt": "assistant"}
TEMPLATE_TOKEN = re.compile(r"<\|\w+\|>|</?s>|<[be]os>|<(start|end)_of_\w+>|\[/?INST\]|ASSISTANT:|Assistant:\s*$")
HA_DPO_PROMPTS = (  # those of its loader: the description file has none
    "Describe this image in detail.",
    "Take a look at this image and describe what you notice.",
    "Please provide a detailed description of the picture.",
    "Could you describe the contents of this image for me?",
)


class LeftOut(Exception):
    """Why a row, though well formed, gives no pair."""


class Source(NamedTuple):
    """What a row does not say about itself."""

    file: Path
    images: Path  # the folder that its image paths start from
    info: dict  # LLaMA-Factory: the file's entry in dataset_info.json. HA-DPO: image id -> path


class Record(NamedTuple):
    image: str | bytes  # a path, or the file's content
    turns: list[dict]  # the prompt: {role, content}, the content a string
    pairs: list[dict]  # chosen, rejected and what is known of them; or `left_out`, with the reason


# ---- Parts that layouts share ----


def take(row: Any, key: str, *kinds: type, default: Any = None) -> Any:
    """Remove a value from its row and check its type. Null counts as absent, since Arrow fills absent keys with it."""
    if not isinstance(row, dict):
        raise InputError(f"expected an object with '{key}', found {row!r:.60}")
    if row.get(key) is None and default is None:
        raise InputError(f"missing field '{key}'")
    value = row.pop(key, None)
    if value is not None and not isinstance(value, kinds):
        raise InputError(f"'{key}' must be {' or '.join(kind.__name__ for kind in kinds)}, not {value!r:.60}")
    return default if value is None else value


def one_image(row: dict, *keys: str) -> str | bytes:
    """The image under the first key that has any: a path, bytes or Arrow's {bytes, path}, alone or in a list."""
    if any(row.get(key) for key in ("videos", "audios", "tools")):
        raise LeftOut("video, audio or tools")
    found: Any = next(filter(None, [row.pop(key, None) for key in keys]), [])
    images = found if isinstance(found, list) else [found]
    if len(images) != 1:
        raise LeftOut("several images" if images else "no image")
    image = images[0].get("bytes") or images[0].get("path") if isinstance(images[0], dict) else images[0]
    if not image:
        raise LeftOut("no image")
    if not isinstance(image, str | bytes):
        raise InputError(f"an image must be a path or {{bytes, path}}, not {image!r:.60}")
    if isinstance(image, str) and re.match(r"\w+://|data:", image):
        raise LeftOut("the image is a URL")
    return image


def locate(image: str | bytes, source: Source) -> str | bytes:
    """For the loaders that also open a path from the working directory."""
    elsewhere = isinstance(image, str) and not os.path.isfile(source.images / image) and os.path.isfile(image)
    return os.path.abspath(image) if elsewhere else image


def turn(role: str, content: str) -> dict:
    return {"role": role, "content": content}


def read_turn(message: Any, tags: dict | None = None) -> dict:
    """{from, value} or {role, content}, with text or typed parts. `tags` are LLaMA-Factory's names for all these."""
    tags = tags or {}
    keys = ("from", "value") if isinstance(message, dict) and "from" in message else ("role", "content")
    role = take(message, tags.get("role_tag", keys[0]), str)
    content = take(message, tags.get("content_tag", keys[1]), str, list)
    if isinstance(content, list):  # by `type`: in Parquet an image part has a `text` too
        content = "".join(MARKER if take(part, "type", str) == "image" else take(part, "text", str) for part in content)
    renamed = {tags.get(f"{name}_tag"): name for name in ("system", "user", "assistant")}
    return turn((ROLES | renamed).get(role, role), content)


def read_turns(row: dict, key: str, tags: dict | None = None) -> list[dict]:
    return [read_turn(message, tags) for message in take(row, key, list)]


def flat_turns(row: dict, question: str, history: str = "history") -> list[dict]:
    """The column layouts keep earlier turns apart, as [question, answer] lists."""
    rounds = take(row, history, list, default=[])
    if not all(isinstance(both, list) and [type(text) for text in both] == [str, str] for both in rounds):
        raise InputError(f"'{history}' must be a list of [question, answer]")
    return [turn(*said) for both in rounds for said in zip(("user", "assistant"), both)] + [turn("user", question)]


def with_system(text: str, turns: list[dict]) -> list[dict]:
    """A system turn wins over a system column."""
    return [turn("system", text), *turns] if text and not any(t["role"] == "system" for t in turns) else turns


def image_first(turns: list[dict]) -> list[dict]:
    """As LLaVA's loaders do: wherever in a turn the marker stands, and however often, the image opens that turn."""
    return [
        turn("user", MARKER + t["content"].replace(MARKER, "").strip())
        if t["role"] == "user" and MARKER in t["content"]
        else t
        for t in turns
    ]


def ask(question: str) -> list[dict]:
    return image_first([turn("user", question)])


def require_marker(turns: list[dict]) -> None:
    if not any(MARKER in t["content"] for t in turns):
        raise InputError("the row has one image, but its prompt marks none")


def split_answer(turns: list[dict]) -> tuple[list[dict], str]:
    """A whole conversation -> its prompt, which ends with the last user turn, and the answer to that."""
    end = max((i + 1 for i, t in enumerate(turns) if t["role"] == "user"), default=0)
    if len(turns) - end > 1:
        raise LeftOut("an answer of several turns")
    if end == len(turns) or turns[-1]["role"] != "assistant":
        raise InputError("the last turn must be the assistant's answer")
    return turns[:end], turns[-1]["content"]


def read_answer(row: dict, key: str, tags: dict | None = None) -> str:
    """A string, a message, or a list of one message."""
    answer = take(row, key, str, dict, list)
    if isinstance(answer, str):
        return answer
    earlier, text = split_answer([read_turn(m, tags) for m in (answer if isinstance(answer, list) else [answer])])
    if earlier:
        raise LeftOut("an answer of several turns")
    return text


def pair(chosen: str, rejected: str, **known: Any) -> list[dict]:
    return [{"chosen": chosen, "rejected": rejected} | known]


def every_pair(answers: list[dict]) -> list[dict]:
    """Answers with a `response` and a `score` -> every unordered pair, the higher score chosen."""
    if len(answers) < 2:
        raise LeftOut("fewer than two answers")
    answers = [answer | {"index": i} for i, answer in enumerate(answers)]
    pairs = []
    for both in itertools.combinations(answers, 2):
        better, worse = sorted(both, key=lambda answer: -answer["score"])
        sides = {"chosen": better, "rejected": worse}
        known = {
            f"{side}_{key}": a[key] for side, a in sides.items() for key in a if key != "response" and a[key] != ""
        }
        if not math.isfinite(better["score"] - worse["score"]):
            known["left_out"] = "a rating is no number"
        elif better["score"] == worse["score"]:
            known["left_out"] = "tie"
        pairs += pair(better["response"], worse["response"], **known)
    return pairs


def untemplate(row: dict) -> tuple[list[dict], list[dict]]:
    """Strings that were meant to reach the model verbatim. A template over a template would nest two chats silently."""
    prompt = take(row, "prompt", str).strip().removeprefix("<s>")
    answers = [take(row, key, str).strip().removesuffix("</s>") for key in ("chosen", "rejected")]
    system, *said = re.split(r"\s*\b(USER|ASSISTANT):\s*", prompt)
    if said[-2:] == ["ASSISTANT", ""]:  # Vicuna. Its stock system text goes, so that each model gets its own.
        turns = [turn(role.lower(), text.removesuffix("</s>")) for role, text in zip(said[:-2:2], said[1::2])]
        turns = with_system(system.strip().removeprefix(score.LLAVA_SYSTEM).strip(), turns)
    else:
        turns = [turn("user", prompt)]
    for text in [t["content"] for t in turns] + answers:
        if token := TEMPLATE_TOKEN.search(text):
            raise InputError(f"{token[0]!r} belongs to a chat template, and only Vicuna's can be undone; take it out")
    return turns, pair(*answers)


# ---- The layouts ----


def bpo(row: dict, source: Source) -> Record:
    image = one_image(row, "image")
    answers = [
        {
            "response": take(c, "response", str),
            "score": take(c, "score", int, float),
            "type": take(c, "type", str, default=""),
        }
        for c in take(row, "completions", list)
    ]
    if any(len(answer["response"].split()) > 350 for answer in answers):
        raise LeftOut("an answer has over 350 words")
    return Record(image, ask(take(row, "prompt", str)), every_pair(answers))


def mean_rating(aspects: dict) -> float:
    ratings = [take(aspect, "Rating", str, int, float, default="") for aspect in aspects.values()]
    try:
        return fmean(map(float, ratings))
    except ValueError:  # "N/A", say: only the pairs with this answer are lost
        return math.nan


def vlfeedback(row: dict, source: Source) -> Record:
    image = one_image(row, "image", "img_path")
    completions = take(row, "completions", dict, list)
    if isinstance(completions, dict):
        columns = {key: take(completions, key, list) for key in list(completions)}
        if len({len(column) for column in columns.values()}) > 1:
            raise InputError("the lists in 'completions' differ in length")
        completions = [dict(zip(columns, values)) for values in zip(*columns.values())]
    answers = [
        {
            "response": take(c, "response", str),
            "score": mean_rating(take(c, "annotations", dict)),
            "model": take(c, "model", str, default=""),
        }
        for c in completions
    ]
    return Record(image, ask(take(row, "prompt", str)), every_pair(answers))


def mdpo(row: dict, source: Source) -> Record:
    return Record(locate(one_image(row, "img_path"), source), *untemplate(row))


def llava_rlhf(row: dict, source: Source) -> Record:
    image = one_image(row, "image")
    turns, _ = split_answer(read_turns(row, "conversations"))  # each output takes the last answer's place
    outputs = [take(take(row, key, dict), "value", str) for key in ("output_1", "output_2")]
    if (preference := take(row, "preference", int)) not in (1, 2):
        raise InputError(f"'preference' must be 1 or 2, not {preference}")
    return Record(image, image_first(turns), pair(outputs[preference - 1], outputs[2 - preference]))


def rlaif_v(row: dict, source: Source) -> Record:
    image = one_image(row, "image")  # `image_path` only says where it came from
    row.pop("logps", None)  # another model's, under another template
    return Record(image, ask(take(row, "question", str)), pair(take(row, "chosen", str), take(row, "rejected", str)))


def rlhf_v(row: dict, source: Source) -> Record:
    try:
        texts = json.loads(take(row, "text", str))
    except ValueError as error:
        raise InputError(f"'text' must hold JSON: {error}") from error
    row |= {key: take(texts, key, str) for key in ("question", "chosen", "rejected")}
    return rlaif_v(row, source)


def trl(row: dict, source: Source) -> Record:
    image = one_image(row, "images", "image")
    if isinstance(row.get("prompt"), str):
        return Record(image, *untemplate(row))
    messages = take(row, "prompt", list)
    typed = [isinstance(message, dict) and isinstance(message.get("content"), list) for message in messages]
    turns = [read_turn(message) for message in messages]
    if all(parts for parts, t in zip(typed, turns) if t["role"] == "user"):
        require_marker(turns)
    turns = [t if parts else image_first([t])[0] for parts, t in zip(typed, turns)]
    return Record(image, turns, pair(read_answer(row, "chosen"), read_answer(row, "rejected")))


def llama_factory(row: dict, source: Source) -> Record:
    names = {"prompt": "instruction", "query": "input", "messages": "conversations"}
    names |= {key: key for key in ("chosen", "rejected", "images")}
    if source.info:  # then a system or history column counts only if it is named
        names |= source.info.get("columns", {})
    else:
        names |= {key: key for key in ("system", "history", "messages") if row.get(key)}
    tags = source.info.get("tags")
    image = locate(one_image(row, names["images"]), source)
    if source.info.get("formatting", "alpaca") == "alpaca" and names["messages"] not in row:
        question = take(row, names["prompt"], str), take(row, names["query"], str, default="")
        turns = flat_turns(row, "\n".join(filter(None, question)), names.get("history", ""))
    else:
        turns = read_turns(row, names["messages"], tags)
    turns = with_system(take(row, names.get("system", ""), str, default=""), turns)
    try:
        score.chat_messages([turn(t["role"], "") for t in turns])
    except InputError as error:  # its loader skips these with a warning
        raise LeftOut("turns out of order") from error
    require_marker(turns)
    return Record(
        image, turns, pair(read_answer(row, names["chosen"], tags), read_answer(row, names["rejected"], tags))
    )


def ms_swift(row: dict, source: Source) -> Record:
    image = one_image(row, "images", "image")
    if row.get("rejected_messages") or row.get("rejected_images"):
        raise LeftOut("the rejected side has its own prompt or image")
    if row.get("query") is None:
        turns, chosen = split_answer(read_turns(row, "messages"))
    else:
        turns, chosen = flat_turns(row, take(row, "query", str)), take(row, "response", str)
    turns = with_system(take(row, "system", str, default=""), turns)
    return Record(locate(image, source), turns, pair(chosen, read_answer(row, "rejected_response")))


def ha_dpo(row: dict, source: Source) -> Record:
    described = "image_id" not in row  # then the file is keyed by the image's id
    row["image_id"] = image_id = str(take(row, "id" if described else "image_id", str, int))
    if source.info and image_id not in source.info:
        raise InputError(f"image {image_id} is not in {source.images / 'image_data.json'}")
    image = source.info.get(image_id, f"{image_id}.jpg")
    if described:
        draw = random.Random(image_id).choice  # so that a row gives the same pair in any file and order
        chosen, rejected = (draw(take(row, key, list) or [""]) for key in ("chosen", "rejected"))
        row |= {"question": draw(HA_DPO_PROMPTS), "chosen": chosen, "reject": rejected}
    elif take(row, "correct", bool):
        raise LeftOut("marked correct")
    return Record(image, ask(take(row, "question", str)), pair(take(row, "chosen", str), take(row, "reject", str)))


def povid(row: dict, source: Source) -> Record:
    image = one_image(row, "image")
    turns, chosen = split_answer(image_first(read_turns(row, "conversations")))
    others, rejected = split_answer(image_first(read_turns(row, "rejected_conversations")))
    if turns != others:
        raise LeftOut("the rejected side has its own prompt or image")
    return Record(image, turns, pair(chosen, rejected))


def sugarcrepe(row: dict, source: Source) -> Record:
    captions = take(row, "caption", str), take(row, "negative_caption", str)
    return Record(
        one_image(row, "filename"), ask("Describe this image briefly."), pair(*captions, edit=source.file.stem)
    )


LAYOUTS = bpo, vlfeedback, mdpo, llava_rlhf, rlhf_v, rlaif_v, trl, llama_factory, ms_swift, ha_dpo, povid, sugarcrepe
FORMATS = {layout.__name__.replace("_", "-"): layout for layout in LAYOUTS}
