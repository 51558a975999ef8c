"""What every layout's reader takes and gives, and how it reads a record's fields and image.

A reader takes the keys that it uses out of the record. The rest pass through to the pair file.
"""

import base64
import io
import os
import re
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from vlmkit import images, pairs
from vlmkit.errors import InputError

BASE64 = re.compile(r"(data:[^,]*;base64,)?([A-Za-z0-9+/\r\n]+)[=\s]*")


class Reason(StrEnum):
    """Why a record, though well formed, gives no pair, or fewer."""

    NO_IMAGE = "no image"
    SEVERAL_IMAGES = "several images"
    OTHER_MEDIA = "video, audio or tools"
    URL = "the image is a URL"
    UNREADABLE_IMAGE = "the embedded image is unreadable"
    EMPTY_PROMPT = "an empty prompt"
    TURNS_OUT_OF_ORDER = "turns out of order"
    OWN_PROMPT = "the rejected side has its own prompt or image"
    GROUNDING = "placeholders for boxes or objects"
    EMPTY_ANSWER = "an empty answer"
    IDENTICAL_ANSWERS = "identical answers"
    SEVERAL_TURNS = "an answer of several turns"
    TOO_FEW_ANSWERS = "fewer than two answers"
    LONG_ANSWER = "an answer has over 350 words"
    NO_RATING = "a rating is no number"
    TIE = "tie"
    MARKED_CORRECT = "marked correct"


class LeftOut(Exception):
    """A whole record gives no pair."""

    def __init__(self, reason: Reason):
        super().__init__(reason)
        self.reason = reason


class Source(NamedTuple):
    """What a record does not say about itself."""

    file: Path
    images: Path  # the folder that its image paths start from
    dataset_info: Mapping = {}  # LLaMA-Factory: the file's entry in dataset_info.json
    image_paths: Mapping[str, str] = {}  # HA-DPO: each image id's path in Visual Genome


class Message(NamedTuple):
    role: str
    content: str  # with <image> in the image's place


class Preference(NamedTuple):
    chosen: str
    rejected: str
    columns: Mapping = {}  # what else is known of the two
    left_out: Reason | None = None


class Item(NamedTuple):
    """One record, in the terms of a pair file."""

    image: str | bytes  # a path, or the file's content
    prompt: list[Message]
    preferences: list[Preference]


# ---- Fields ----


def take(record: object, key: str, *kinds: type, default: object = None) -> Any:
    """Remove a value and check its type. Null is absent, since Arrow fills absent keys with it."""
    if not isinstance(record, dict):
        raise InputError(f"expected an object with '{key}', found {record!r:.60}")
    value = record.pop(key, None)
    if value is None:
        if default is None:
            raise InputError(f"missing field '{key}' among {list(record)!s:.200}")
        return default
    if type(value) is int and str in kinds and int not in kinds:
        return str(value)  # the answer to "How many?"
    if not isinstance(value, kinds):
        names = " or ".join(kind.__name__ for kind in kinds)
        raise InputError(f"'{key}' must be {names}, not {value!r:.60}")
    return value


# ---- Images ----


def take_image(record: dict, *keys: str) -> str | bytes:
    """The image under the first key that has any, alone or in a list."""
    if any(record.get(key) for key in ("videos", "audios", "tools")):
        raise LeftOut(Reason.OTHER_MEDIA)
    values = [record.pop(key, None) for key in keys]
    image = next(filter(None, values), None)

    if isinstance(image, list):
        if len(image) > 1:
            raise LeftOut(Reason.SEVERAL_IMAGES)
        image = image[0]
    if isinstance(image, dict):  # Arrow's form
        image = image.get("bytes") or image.get("path")
    if not image:
        raise LeftOut(Reason.NO_IMAGE)

    if isinstance(image, bytes):
        return image
    if not isinstance(image, str):
        raise InputError(f"an image must be a path or {{bytes, path}}, not {image!r:.60}")
    if re.match(r"\w+://", image):
        raise LeftOut(Reason.URL)
    return from_base64(image) or pairs.normalise_path(image)


def image_format(content: bytes) -> str | None:
    """From the header alone."""
    try:
        return Image.open(io.BytesIO(content), formats=images.FORMATS).format
    except OSError, ValueError, Image.DecompressionBombError:
        return None


def from_base64(text: str) -> bytes | None:
    """None for a path. One without a suffix passes for base64, but decodes to no image."""
    match = BASE64.fullmatch(text)
    if match:
        digits = "".join(match[2].split())
        if len(digits) % 4 != 1:  # one digit alone is less than a byte
            content = base64.b64decode(digits + "==")
            if image_format(content):
                return content
    if text.startswith("data:") or len(text) > pairs.MAX_PATH:
        raise LeftOut(Reason.UNREADABLE_IMAGE)
    return None


def locate(image: str | bytes, source: Source) -> str | bytes:
    """For the loaders that also open a path from the working directory."""
    if isinstance(image, bytes) or os.path.isfile(source.images / image):
        return image
    return os.path.abspath(image) if os.path.isfile(image) else image
