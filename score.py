"""Score preference pairs with CLIP (Eqs. 4-5) and with a VLM (Eqs. 7-9).

    python score.py --data pairs.jsonl --images DIR --model M --out scored.jsonl    # or under torchrun

train.py and eval.py take their image loader, model loader, encoder and log-probs from here, so the three cannot
disagree. The parts, in order: the shared row, the model, tokens, files, runs, and the scoring itself.

Shapes: B rows, T tokens in a row, S sequences, E scored tokens, D hidden width, V vocabulary.
"""

import argparse
import gc
import hashlib
import io
import itertools
import json
import math
import os
import re
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

import dadpo


class InputError(Exception):
    """A fault that the user can mend, so it is printed without a traceback."""


# ---- The shared row: [image, prompt | response 1 | response 2 | ...], so that the image is processed once ----


class Turn(NamedTuple):
    """One prompt and one response, in tokens."""

    prompt: list[int]
    response: list[int]
    image: str  # a hash of the image file
    image_inputs: dict[str, Tensor]  # what the processor made of it; `input_ids` is its placeholder tokens
    image_start: int  # where those stand in the prompt


class Batch(NamedTuple):
    inputs: dict[str, Tensor]  # the model's keyword arguments, with a 2-D padding mask
    shared: bool  # False: one turn a row, under the model's own mask and positions
    depth: Tensor  # (B, T) each token's position in its own sequence
    end: Tensor  # (B, T) token j is seen by the tokens j .. end[j] - 1
    last: Tensor  # (S,) each prompt's last token, as an index into B * T
    source: Tensor  # (E,) the tokens that predict a response token, as indices into B * T
    target: Tensor  # (E,) the token that each predicts
    members: Tensor  # (S, longest response) each turn's indices into E, padded with E


def share_prefixes(sequences: list[tuple[int, ...]]) -> tuple[list[int], list[int], list[int], list[list[int]]]:
    """Lay sequences out as a prefix tree, depth first -> (ids, depth, end, where each sequence's tokens went).

    (1, 2, 3) and (1, 2, 4, 5) give ids [1, 2, 3, 4, 5], depth [0, 1, 2, 2, 3] and end [5, 5, 3, 5, 5].
    """
    ids: list[int] = []
    depth: list[int] = []
    end: dict[int, int] = {}
    paths: dict[tuple[int, ...], list[int]] = {(): []}
    # In sorted order, a sequence shares no more with any earlier one than with the one just before it.
    for previous, sequence in itertools.pairwise([(), *sorted(set(sequences))]):
        agreed = next((i for i, (a, b) in enumerate(zip(previous, sequence)) if a != b), len(previous))
        paths[sequence] = paths[previous][:agreed] + list(range(len(ids), len(ids) + len(sequence) - agreed))
        ids += sequence[agreed:]
        depth += range(agreed, len(sequence))
        end |= dict.fromkeys(paths[sequence], len(ids))
    return ids, depth, list(end.values()), [paths[sequence] for sequence in sequences]


def stack_padded(tensors: list[Tensor]) -> Tensor:
    """Concatenate along the first axis and zero-pad the others, as processors do for images with fewer tiles."""
    shape = [max(sizes) for sizes in zip(*(x.shape for x in tensors))]
    pads = [[n for axis in range(x.ndim - 1, 0, -1) for n in (0, shape[axis] - x.shape[axis])] for x in tensors]
    return torch.cat([F.pad(x, pad) for x, pad in zip(tensors, pads)])


def collate(turns: list[Turn], max_shared: float = math.inf) -> Batch:
    """Give each image one row for all its turns, unless some turn is longer than `max_shared` tokens."""
    shared = all(len(turn.prompt) + len(turn.response) <= max_shared for turn in turns)
    rows: dict[object, list[int]] = {}
    for s, turn in enumerate(turns):
        rows.setdefault((turn.image, *turn.prompt[: turn.image_start]) if shared else s, []).append(s)
    # Each row becomes a tree. A response's last token predicts nothing, so it is no input.
    trees = [share_prefixes([(*turns[s].prompt, *turns[s].response[:-1]) for s in row]) for row in rows.values()]
    ids, depth, end = (stack_padded([torch.tensor([tree[i]]) for tree in trees]) for i in range(3))
    if shared and torch.cuda.is_available():  # few distinct lengths: a GPU plans its attention anew for each
        ids, depth, end = (F.pad(x, (0, -x.shape[1] % 16)) for x in (ids, depth, end))

    # Which token of a row predicts which token of a response.
    scored: dict[tuple[int, int], int] = {}  # (source, target) -> index; responses that agree share an entry
    last, members = {}, {}
    for b, (row, (*_, paths)) in enumerate(zip(rows.values(), trees)):
        for s, path in zip(row, paths):
            sources = [b * ids.shape[1] + t for t in path[len(turns[s].prompt) - 1 :]]
            last[s] = sources[0]
            members[s] = [scored.setdefault(edge, len(scored)) for edge in zip(sources, turns[s].response)]

    # The model's inputs, with each row's image once.
    inputs = {"input_ids": ids, "attention_mask": (end > 0).long()}  # from lengths: the pad id may be a real token
    firsts = [turns[row[0]] for row in rows.values()]
    for name in firsts[0].image_inputs.keys() - inputs.keys():  # pass on all that the processor made
        values = [turn.image_inputs[name] for turn in firsts]
        if name.endswith("token_type_ids"):  # one value a token, 0 for text
            starts = [turn.image_start for turn in firsts]
            values = [F.pad(x, (start, ids.shape[1] - start - x.shape[1])) for x, start in zip(values, starts)]
        inputs[name] = stack_padded(values)
    source, target = torch.tensor(list(scored), dtype=torch.long).view(-1, 2).T.contiguous()
    indices = [torch.tensor(members[s], dtype=torch.long) for s in range(len(turns))]
    padded = pad_sequence(indices, batch_first=True, padding_value=len(scored))
    return Batch(inputs, shared, depth, end, torch.tensor([last[s] for s in range(len(turns))]), source, target, padded)


def model_inputs(model: Any, batch: Batch) -> dict[str, Tensor]:
    """The batch on the model's device, with a mask and positions under which each turn seems alone in its row."""
    inputs = {name: x.to(model.device, non_blocking=True) for name, x in batch.inputs.items()}
    inputs |= {name: x.to(model.dtype) for name, x in inputs.items() if x.is_floating_point()}
    if batch.shared:
        positions = batch.depth  # (B, T)
        if hasattr(model.base_model, "get_rope_index"):
            # Qwen numbers image tokens by row and column. The image lies in the tree's trunk, so a token at depth d
            # takes the position that a plain row has at index d.
            plain, _ = model.base_model.get_rope_index(**batch.inputs)  # (3, B, T)
            positions = plain.gather(-1, batch.depth.expand_as(plain))
        end = batch.end.to(model.device, non_blocking=True)[:, None, None, :]  # (B, 1, 1, T)
        key = torch.arange(end.shape[-1], device=model.device)
        query = key[:, None]
        ancestor = (key < query) & (query < end)  # (B, 1, T, T)
        inputs["attention_mask"] = ancestor | (key == query)  # padding sees itself, or its softmax would be NaN
        inputs["position_ids"] = positions.to(model.device, non_blocking=True)
    return inputs


@contextmanager
def skip_unread_mlp(model: Any, batch: Batch) -> Iterator[None]:
    """Nothing reads the last layer's output at the image or the prompt, so its MLP can leave them out."""
    mlp = getattr(model.get_decoder().layers[-1], "mlp", None) if batch.shared else None
    if mlp is None or model.training:  # in training mode, transformers may run the layer again after we have left
        yield
        return
    start = int((batch.last % batch.end.shape[1]).min())  # the earliest end of a prompt in any row
    cut = mlp.register_forward_pre_hook(lambda _, inputs: inputs[0][:, start:])
    with cut, mlp.register_forward_hook(lambda _, inputs, output: F.pad(output, (0, 0, start, 0))):
        yield


def response_logprobs(model: Any, batch: Batch, chunk: int = 512, trim: bool = True) -> Tensor:
    """Eqs. 7-8: each response's summed log-prob (S,), in float32, its end-of-turn token included.

    The equations leave the question out; as Section 5.1 does, we condition on the image and the question.
    """
    indices = batch.source, batch.target, batch.members
    source, target, members = (x.to(model.device, non_blocking=True) for x in indices)
    with skip_unread_mlp(model, batch) if trim else nullcontext():
        hidden = model.base_model(**model_inputs(model, batch), use_cache=False).last_hidden_state  # (B, T, D)
    hidden = hidden.flatten(0, 1)[source]  # (E, D): the LM head never sees the image or the prompt

    def head(hidden: Tensor, target: Tensor) -> Tensor:
        return -F.cross_entropy(model.get_output_embeddings()(hidden).float(), target, reduction="none")

    # Logits (chunk, V) are the largest tensors here, so the backward pass computes them again rather than keep them.
    logp = [checkpoint(head, *part, use_reentrant=False) for part in zip(hidden.split(chunk), target.split(chunk))]
    return F.pad(torch.cat(logp), (0, 1))[members].sum(dim=1)


def out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)  # GPU, or CPU


def can_share_rows(model: Any, turn: Turn, words: list[int]) -> bool:
    """Try the shared row on a real image and prompt: some models get it wrong and raise no error.

    In bfloat16 two layouts of one pair differ by up to 0.7 nats, which would hide most faults. So the deciding tests
    compare rows of one shape, which round alike. `words` are a dozen or so distinct token ids, in ascending order.
    """

    def row(*responses: list[int], max_shared: float = math.inf) -> Batch:
        return collate([turn._replace(response=response) for response in responses], max_shared)

    def own_forward(batch: Batch) -> float:
        inputs = model_inputs(model, batch._replace(shared=False))
        if batch.shared:  # hide the last token, so that attention takes the kernel for masks here too
            inputs["attention_mask"] = F.pad(inputs["attention_mask"][:, :-1], (0, 1))
        logits = model(**inputs, use_cache=False, logits_to_keep=batch.source.to(model.device)).logits[0]  # (E, V)
        logp = -F.cross_entropy(logits.float(), batch.target.to(model.device), reduction="none")
        return logp.cpu()[batch.members[0]].sum().item()

    # Branches are laid out by their first token: `probe` comes before `after`, and behind the other two.
    probe, after, before, other = words[1:], words[:0:-1], words[:-1], words[:1] + words[:1:-1]
    with torch.no_grad():
        try:
            rows = row(probe, after), row(probe, before), row(probe, other)
            first = response_logprobs(model, rows[0], trim=False)[0].item()
            second, changed = (response_logprobs(model, batch)[0].item() for batch in rows[1:])
            matches_model = abs(first - own_forward(rows[0])) < 1e-4
            ignores_sibling = abs(second - changed) < 1e-4
            ignores_order = abs(first - second) < len(probe) * (1e-4 if model.dtype == torch.float32 else 0.2)
            if matches_model and ignores_sibling and ignores_order:
                return True
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:  # it rejects our row
            if out_of_memory(error):
                raise
        alone = row(probe, max_shared=0)
        if not abs(response_logprobs(model, alone).item() - own_forward(alone)) < 1e-3:
            raise InputError(f"{model.name_or_path} is not supported: its logits are not its LM head's output")
    return False


# ---- The model ----

DEFAULT_MODEL = "llava-hf/llava-1.5-7b-hf"
LLAVA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
LLAVA_TEMPLATE = (  # Vicuna v1, on which LLaVA-1.5 was tuned. The llava-hf template lacks its system text and its </s>.
    "{% if messages[0].role != 'system' %}" + LLAVA_SYSTEM + " {% endif %}"
    "{% for m in messages %}{% if m.role != 'system' %}{{ m.role | upper }}: {% endif %}"
    "{% if m.content is string %}{{ m.content }}{% endif %}"  # as other tools send it to a model that we saved
    "{% for part in m.content if part.type == 'image' %}{{ '<image>\\n' }}{% endfor %}"
    "{{ m.content | selectattr('type', 'eq', 'text') | join(' ', 'text') }}"
    "{{ '</s>' if m.role == 'assistant' else ' ' }}{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


class Encoder(NamedTuple):
    """All that it takes to turn a pair into tokens. It holds no weights, so data workers can have a copy."""

    processor: Any
    lead: str  # what the template puts between the generation prompt and a response: a space, or nothing
    end_of_turn: int
    max_length: int
    max_shared: float  # the longest turn that may share a row


def cap_tiles(processor: Any, config: Any, max_tiles: int) -> None:
    """Let an image have at most `max_tiles` tiles, whatever the family calls that."""
    images = processor.image_processor
    if hasattr(images, "do_image_splitting"):  # SmolVLM: the largest square grid that fits
        images.do_image_splitting = max_tiles >= 4
        if images.do_image_splitting:
            side = math.isqrt(max_tiles) * images.max_image_size["longest_edge"]
            images.size.longest_edge = min(images.size.longest_edge, side)
    elif hasattr(images, "image_grid_pinpoints"):  # LLaVA-NeXT and OneVision
        side = config.vision_config.image_size
        grids = [grid for grid in images.image_grid_pinpoints if math.prod(grid) <= max_tiles * side**2]
        images.image_grid_pinpoints = config.image_grid_pinpoints = grids or [[side, side]]
    elif hasattr(images, "max_patches"):  # InternVL
        images.max_patches = min(images.max_patches, max_tiles)
    elif hasattr(images, "merge_size"):  # Qwen has no tiles: count 256 tokens as one. Its "edges" are areas.
        area = max_tiles * 256 * (images.patch_size * images.merge_size) ** 2
        images.size.longest_edge = min(images.size.longest_edge, area)
        images.size.shortest_edge = min(images.size.shortest_edge, area)
    elif not (images.size.height or getattr(images, "do_center_crop", False)):  # these are one tile already
        raise InputError(f"--max-tiles does not know how to cap {type(images).__name__}; leave it out")


def load_pretrained(model_class: Any, processor_class: Any, name: str, dtype: str, flag: str) -> tuple[Any, Any]:
    """(model, processor), with every weight there and no code from the hub."""
    try:
        processor = processor_class.from_pretrained(name, trust_remote_code=False)
        # Left alone, transformers fetches kernels from the hub and runs them, picking those for inference.
        options = {"trust_remote_code": False, "use_kernels": False, "output_loading_info": True}
        model, report = model_class.from_pretrained(name, dtype=dtype, **options)
    except (OSError, ValueError) as error:
        where = "" if os.path.isdir(name) else " from the hub, and there is no such folder"
        raise InputError(f"cannot load {flag} {name}{where}: {error!s:.1000}") from error
    if report["missing_keys"]:
        raise InputError(f"{name} lacks weights, which would be random: {sorted(report['missing_keys'])[:3]}")
    return model, processor


def load_model(args: argparse.Namespace, device: torch.device) -> tuple[Any, Encoder]:
    """The frozen VLM and its encoder. It stays in eval mode, the one switch that turns every kind of dropout off."""
    from transformers import AutoModelForImageTextToText, AutoProcessor, LlavaImageProcessor  # takes seconds

    folder = Path(args.model)
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise InputError(f"{folder} is an adapter: evaluate it as --adapter, or make a model with extras.merge")
    if args.dtype == "bfloat16" and read_settings(folder).get("dtype") == "float32":
        raise InputError(f"{folder} was made in float32, and bfloat16 would round its update away; use --dtype float32")
    model, processor = load_pretrained(AutoModelForImageTextToText, AutoProcessor, args.model, args.dtype, "--model")
    if not (getattr(processor, "chat_template", None) and getattr(processor, "image_token", None)):
        raise InputError(f"{args.model} is not supported: its processor has no chat template or no image token")

    def render(*answer: dict) -> str:
        messages = [*chat_messages("Q"), *answer]
        return processor.apply_chat_template(messages, add_generation_prompt=not answer)

    text = model.config.get_text_config()
    bare = render().removeprefix(LLAVA_SYSTEM + " ") == "USER: <image>\nQ ASSISTANT:"
    if bare and (model.config.model_type, text.model_type) == ("llava", "llama"):  # LLaVA-1.5, not just its class
        processor.chat_template = LLAVA_TEMPLATE
        # It was tuned on images padded to a square, while llava-hf crops them.
        padded = processor.image_processor.to_dict() | {"do_pad": True}
        processor.image_processor = LlavaImageProcessor.from_dict(padded)
    if args.max_tiles:
        cap_tiles(processor, model.config, args.max_tiles)

    head, _, tail = render({"role": "assistant", "content": [{"type": "text", "text": "ANSWER"}]}).partition("ANSWER")
    tokenizer = processor.tokenizer
    closing = [t for t in tokenizer.encode(tail, add_special_tokens=False) if t in tokenizer.added_tokens_decoder]
    end_of_turn = next((t for t in closing if tokenizer.added_tokens_decoder[t].special), tokenizer.eos_token_id)
    # Our mask replaces the model's own, sliding window and all, so longer turns have to go one to a row.
    window = "sliding_attention" in getattr(text, "layer_types", ["sliding_attention"])
    max_shared = (window and getattr(text, "sliding_window", None)) or math.inf
    max_length = args.max_length or text.max_position_embeddings
    encoder = Encoder(processor, " " * (head == render() + " "), end_of_turn, max_length, max_shared)
    return model.to(device).eval().requires_grad_(False), encoder


def check_model(model: Any, encoder: Encoder, items: Iterable[Any]) -> Encoder:
    """The start-up check, on the first usable item's image: our tokens must be the processor's, our rows right."""
    for item in items:
        try:
            image, digest = load_image(item.image)
            (turn,) = encode(encoder, digest, encode_image(encoder, image), "Describe this image.", [None])
            break
        except InputError:
            continue  # the main pass names this row
    else:
        return encoder
    messages = chat_messages("Describe this image.")
    messages[0]["content"][0]["image"] = image
    own = encoder.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True, return_dict=True)
    if turn.prompt != [int(t) for t in own["input_ids"][0]]:
        raise InputError(f"{model.name_or_path} is not supported: its processor merges image and text tokens")
    words = sorted(set(encode_response(encoder, "There is a small red bus next to two old houses in the image.")))
    if not can_share_rows(model, turn, words):
        say(f"{model.name_or_path} fails the shared-row check, so it runs one response a row: right, but slower.")
        return encoder._replace(max_shared=0)
    if encoder.max_shared < encoder.max_length:
        say(f"Turns longer than the sliding window of {encoder.max_shared} tokens run one response a row.")
    return encoder


def compile_layers(model: Any) -> None:
    """Fuse the norms, rotations and gates between the matrix products. All layers share one compiled graph."""
    for layer in model.get_decoder().layers[:-1]:  # the last one changes with each batch: see skip_unread_mlp
        layer.compile(dynamic=True)


def hash_weights(model: torch.nn.Module) -> list[str]:
    def digest(tensor: Tensor) -> str:
        return hashlib.sha256(tensor.flatten().view(torch.uint8).cpu().numpy().data).hexdigest()

    with ThreadPoolExecutor() as pool:
        return list(pool.map(digest, model.state_dict().values()))


def describe_model(model: Any, encoder: Encoder) -> dict[str, str]:
    """What decides a log-prob, beside the tokens and the image file. Weights are hashed, since names can lie."""
    config = re.sub(r'"(_name_or_path|transformers_version)": "[^"]*"', "", model.config.to_json_string())
    return {
        "dtype": str(model.dtype).removeprefix("torch."),
        "weights": fingerprint(hash_weights(model), config),
        "image_settings": fingerprint(encoder.processor.image_processor.to_json_string()),
    }


def fingerprint(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


# ---- Images and text to tokens ----


def load_image(path: str) -> tuple[Image.Image, str]:
    """The image in RGB as a viewer shows it, and a hash of its file."""
    try:
        data = Path(path).read_bytes()
        # Pillow knows more formats, but would run Ghostscript on some.
        formats = "JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM"
        image: Image.Image = Image.open(io.BytesIO(data), formats=formats)
        if max(image.size) > min(20_000, 200 * min(image.size)):  # padded to a square, a thin strip fills the memory
            raise ValueError(f"it is {image.size}; a side may be 20,000 pixels long, and 200 times the other")
        image = ImageOps.exif_transpose(image)
    except Image.UnidentifiedImageError as error:
        raise InputError(f"cannot read image {path}: it is none of {', '.join(formats)}") from error
    except Exception as error:  # a damaged file can raise nearly anything in Pillow
        raise InputError(f"cannot read image {path}: {error}") from error
    if image.mode.startswith("I"):  # 16 bits: converting would clip all but the darkest pixels to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB"), hashlib.sha256(data).hexdigest()


def chat_messages(prompt: Any) -> list[dict]:
    """A string or chat messages -> messages for a template. The image goes at `<image>`, or else before the text."""
    turns = []
    try:
        for message in [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt:
            text = message["content"]
            if not isinstance(text, str):
                text = "".join("<image>" if part["type"] == "image" else part["text"] for part in text)
            turns.append([message["role"], text])
    except (TypeError, KeyError) as error:
        raise InputError("'prompt' must be a string or a list of {role, content} messages") from error
    if not re.fullmatch("(system )?(user assistant )*user", " ".join(str(role) for role, _ in turns)):
        raise InputError("the roles in 'prompt' must be an optional system, then user and assistant in turn, user last")
    markers = sum(text.count("<image>") for role, text in turns if role == "user")
    if markers > 1:
        raise InputError(f"'prompt' marks {markers} images, but a row has one")
    if markers == 0:
        first = next(turn for turn in turns if turn[0] == "user")
        first[1] = "<image>" + first[1]
    messages = []
    for role, text in turns:
        parts: list[dict] = [{"type": "text", "text": text}]
        if role == "user" and "<image>" in text:  # the template brings its own white space around an image
            before, after = (side.strip() for side in text.split("<image>"))
            before += " " * bool(before and after)  # some templates move the image away, and join the two
            parts = [{"type": "text", "text": before}, {"type": "image"}, {"type": "text", "text": after}]
            parts = [part for part in parts if part.get("text") != ""]
        messages.append({"role": role, "content": parts})
    return messages


def encode_image(encoder: Encoder, image: Image.Image) -> dict[str, Tensor]:
    """Pixels, and the tokens that stand for them, once for all the prompts about an image."""
    text = encoder.processor.image_token
    try:
        return dict(encoder.processor(images=[image], text=text, add_special_tokens=False, return_tensors="pt"))
    except ValueError as error:
        raise InputError(f"the model cannot take this {image.width}x{image.height} image: {error}") from error


def encode_response(encoder: Encoder, text: str) -> list[int]:
    """A response as the model would generate it, apart from the prompt so that the two cannot merge into one token."""
    tokenize = partial(encoder.processor.tokenizer.encode, add_special_tokens=False, split_special_tokens=True)
    # Behind an anchor, because SentencePiece would put a space of its own before the start of a text.
    ids = tokenize("A " + text)[len(tokenize("A")) :] if encoder.lead else tokenize(text)
    return [*ids, encoder.end_of_turn]


def encode(encoder: Encoder, image: str, inputs: dict, prompt: Any, responses: Sequence[str | None]) -> list[Turn]:
    """A turn for each response, or with None a prompt to answer. Only a response's end is ever cut."""
    from jinja2 import TemplateError

    processor, tokenizer = encoder.processor, encoder.processor.tokenizer
    try:
        ids = tokenizer.apply_chat_template(
            chat_messages(prompt),
            chat_template=processor.chat_template,
            add_generation_prompt=True,
            return_dict=False,
            sanitize_control_tokens=True,  # a user's "</s>" stays text
        )
    except TemplateError as error:
        raise InputError(f"the model's chat template refuses the prompt: {error}") from error
    bos = [tokenizer.bos_token_id]
    if tokenizer.encode("A")[:1] == bos and ids[:1] != bos:  # some tokenizers add it, some templates do
        ids = bos + ids
    start = ids.index(tokenizer.convert_tokens_to_ids(processor.image_token))
    ids[start : start + 1] = inputs["input_ids"][0].tolist()
    room = encoder.max_length - len(ids)
    if room < 1:
        raise InputError(
            f"image and prompt take {len(ids)} tokens, which leaves no room for a response in {encoder.max_length}; "
            "raise --max-length or lower --max-tiles"
        )
    return [Turn(ids, encode_response(encoder, r)[:room] if r else [], image, inputs, start) for r in responses]


def pair_digest(described: dict, chosen: Turn, rejected: Turn) -> str:
    """Equal digests mean equal log-probs: the same weights, precision, image, image settings and tokens."""
    model = [described[key] for key in ("dtype", "weights", "image_settings")]
    return fingerprint(model, chosen.image, chosen.prompt, chosen.response, rejected.response)


# ---- Files ----

# Keys that give another layout away, and its name in extras.convert. The first match wins.
LAYOUTS = {"rejected_conversations": "povid", "output_1": "llava-rlhf", "rejected_response": "ms-swift"}
LAYOUTS |= {"completions img_path": "vlfeedback", "completions": "bpo", "img_path": "mdpo", "reject": "ha-dpo"}
LAYOUTS |= {"conversations": "llama-factory", "question": "rlaif-v", "text": "rlhf-v", "images prompt": "trl"}


class Pair(NamedTuple):
    where: str  # file and line, for messages
    image: str
    prompt: Any  # a string, or chat messages
    chosen: str
    rejected: str


def read_records(path: str | Path, max_line: int = 64_000_000) -> Iterator[tuple[str, dict]]:
    """JSON Lines or one JSON array -> (its file and line, the object) for each row."""
    where = str(path)
    with open(path, encoding="utf-8-sig") as file:
        try:
            for line, text in enumerate(iter(partial(file.readline, max_line), ""), start=1):
                where = f"{path}, line {line}"
                if text.lstrip().startswith("["):
                    where = str(path)
                    rows = [(f"{path}, row {i}", row) for i, row in enumerate(json.loads(text + file.read()), start=1)]
                elif len(text) >= max_line:
                    raise ValueError(f"the line is longer than {max_line:,} characters")
                else:
                    rows = [(where, json.loads(text))] if text.strip() else []
                for where, row in rows:
                    if not isinstance(row, dict):
                        raise ValueError(f"found {str(row)[:40]}")
                    yield where, row
        except UnicodeError as error:
            raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: expected JSON Lines or a JSON array of objects: {error}") from error


def read_json(path: Path) -> dict:
    try:
        if not isinstance(content := json.loads(path.read_text("utf-8-sig")), dict):
            raise ValueError(f"found {content!r:.40}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: expected a JSON object in UTF-8: {error}") from error
    return content


def read_settings(folder: Path) -> dict:
    """What the command that wrote a folder recorded there, if anything."""
    return read_json(folder / "settings.json") if (folder / "settings.json").exists() else {}


def field(where: object, row: Any, *names: str, kind: Any = str) -> Any:
    """The first of `names` that the row has."""
    name = next((name for name in names if isinstance(row, dict) and name in row), None)
    if name is None:
        raise InputError(f"{where}: no field {' or '.join(map(repr, names))}")
    if not isinstance(row[name], kind):
        raise InputError(f"{where}: '{name}' must be {getattr(kind, '__name__', kind)}, not {row[name]!r:.40}")
    return row[name]


def read_pair(where: str, row: dict, images: str) -> Pair:
    """Check all that can be checked without a model."""
    try:
        if missing := [key for key in Pair._fields[1:] if row.get(key) is None]:
            layout = next((name for keys, name in LAYOUTS.items() if set(keys.split()) <= row.keys()), "FORMAT")
            hint = f"if it is a download, convert it: python -m extras.convert {layout} --data FILE --out pairs.jsonl"
            raise InputError(f"missing field '{missing[0]}' among {str(list(row))[:200]}; {hint}")
        for key in "image", "chosen", "rejected":
            if not isinstance(row[key], str):
                raise InputError(f"'{key}' must be one string; python -m extras.convert reads other layouts")
            if not row[key].strip():
                raise InputError(f"'{key}' is empty")
        texts = [part.get("text", "") for message in chat_messages(row["prompt"]) for part in message["content"]]
        if texts[-1].rstrip().endswith("ASSISTANT:"):  # a second template would nest two conversations
            raise InputError("'prompt' is already in a chat template; python -m extras.convert trl takes that off")
        if len("".join([*texts, row["chosen"], row["rejected"]]).encode()) > 2_000_000:  # half an emoji fails here too
            raise InputError("prompt and responses are longer than 2,000,000 bytes")
        if not os.path.isfile(image := os.path.join(images, row["image"])):
            raise InputError(f"missing image {image}; is --images right?")
    except (InputError, UnicodeError) as error:
        raise InputError(f"{where}: {error}") from error
    return Pair(where, image, row["prompt"], row["chosen"], row["rejected"])


def scoring_of(row: dict) -> dict:
    """How score.py scored the row. An unscored row may have a column of that name with anything in it."""
    return row["scoring"] if isinstance(row.get("scoring"), dict) else {}


def refuse_rows(faults: list[str], advice: str = "") -> None:
    if faults:
        more = f"\n... and {len(faults) - 20} more" if len(faults) > 20 else ""
        raise InputError(f"{len(faults)} bad row(s){advice}:\n" + "\n".join(faults[:20]) + more)


def write_whole(path: str | Path, parts: Iterable[str | bytes]) -> None:
    """Write under another name and then rename, so that a kill or a full disk never leaves half a file."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(f"{path}.tmp", "wb") as file:
            file.writelines(part.encode(errors="backslashreplace") if isinstance(part, str) else part for part in parts)
            file.flush()
            os.fsync(file.fileno())
        os.replace(f"{path}.tmp", path)
    finally:
        Path(f"{path}.tmp").unlink(missing_ok=True)


def file_hash(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def code_hash() -> str:
    """After an edit to the scripts, --overwrite must not take up the work that the old code began."""
    # A user may keep only some of them, or run a copy under another name.
    paths = {Path(__file__).with_name(f"{name}.py") for name in ("dadpo", "score", "train", "eval")} | {sys.argv[0]}
    return fingerprint(sorted({file_hash(path) for path in paths if os.path.isfile(path)}))


# ---- Runs: flags, ranks, workers, and work that survives a kill ----


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def shared_flags(description: str | None, micro_batch_size: int) -> argparse.ArgumentParser:
    """The flags that mean the same in every script."""
    dtype, workers = ("bfloat16", 4) if torch.cuda.is_available() else ("float32", 0)
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", type=lambda m: os.path.abspath(m) if os.path.isdir(m) else m, help="a hub name or a folder")
    add("--images", type=os.path.abspath, help="the folder that image paths start from")
    add("--max-tiles", type=positive, help="the most tiles an image is cut into; use 1 on a CPU")
    add("--max-length", type=positive, help="the most tokens in image, prompt and response; default: the model's limit")
    add("--dtype", choices=["float32", "bfloat16"], default=dtype, help="default: %(default)s")
    add("--micro-batch-size", type=positive, default=micro_batch_size, help="images a forward pass (%(default)s)")
    add("--workers", type=int, choices=range(65), metavar="N", default=workers, help="for data, a rank (%(default)s)")
    add("--overwrite", action="store_true", help="replace what another run left at --out")
    return parser


def rank_and_world() -> tuple[int, int]:
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def say(message: str) -> None:
    if rank_and_world()[0] == 0:
        tqdm.write(message)


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def start_ranks() -> torch.device:
    """This rank's device. Under torchrun, also join the other ranks."""
    # Once it has freed a large block, glibc keeps smaller ones for reuse. Page faults would take 15% of a CPU's time.
    torch.empty(31 << 20, dtype=torch.uint8)
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    if "RANK" in os.environ and not dist.is_initialized():
        wait = timedelta(hours=2)  # in scoring, ranks meet only at the end
        dist.init_process_group(backend, timeout=wait, device_id=device if backend == "nccl" else None)
    return device


def run(main: Callable[[], object]) -> None:
    """Call a script's main, and turn what the user can mend into one message. torchrun then stops the other ranks."""
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        sys.exit("error: out of memory; try --micro-batch-size 1, --max-tiles, or in training --checkpoint-activations")
    if dist.is_initialized():
        # Python aborts if it exits while one of gloo's threads still holds a tensor of the last exchange.
        dist.barrier()
        gc.collect()  # a DDP wrapper would keep those threads alive
        dist.destroy_process_group()


def check_same_run(out: str | Path, stored: dict, settings: dict) -> None:
    if not stored:
        raise InputError(f"{out} holds results that this command did not write; choose another --out, or --overwrite")
    changes = [f"{key} was {stored.get(key)}, is {new}" for key, new in settings.items() if stored.get(key) != new]
    if changes:
        raise InputError(f"{out} holds another run ({'; '.join(changes)}); choose another --out, or --overwrite")


class Apply(Dataset):
    """A DataLoader's workers call `function` on what its sampler yields, so they never touch the whole data set."""

    def __init__(self, function: Callable) -> None:
        self.function = function

    def __getitem__(self, job: Any) -> Any:
        try:
            return self.function(job)
        except InputError as error:
            return error  # raised here, it would come back wrapped in a traceback


def prefetch(function: Callable, jobs: Iterable, workers: int, start: str | None = None) -> Iterator[Any]:
    """function(job) for each job, in order, prepared by worker processes while the model runs."""
    options: dict = {"num_workers": workers, "multiprocessing_context": start} if workers else {}
    pin = torch.cuda.is_available()
    for result in DataLoader(Apply(function), batch_size=None, sampler=jobs, pin_memory=pin, **options):
        if isinstance(result, InputError):
            raise result
        yield result


def group_by_image(items: Iterable[Any], max_chars: int = 16_000) -> list[list[Any]]:
    """Items -> rows of those with one image, longest first, so that neighbours need little padding.

    A row is closed at `max_chars` of distinct text, since its mask grows with the square of its length.
    """
    rows: list[list[Any]] = []
    sizes: list[int] = []
    for _, group in itertools.groupby(sorted(items, key=lambda item: item.image), key=lambda item: item.image):
        seen: set[str] = set()
        for item in group:
            texts = {str(getattr(item, field, "")) for field in ("prompt", "chosen", "rejected")}
            if not seen or sizes[-1] > max_chars:
                seen = set()
                rows.append([])
                sizes.append(0)
            rows[-1].append(item)
            sizes[-1] += sum(len(text) + 20 for text in texts - seen)  # a template adds to even the shortest text
            seen |= texts
    return [row for _, row in sorted(zip(sizes, rows), key=lambda sized: -sized[0])]


def read_journal(folder: Path) -> dict[str, dict]:
    results: dict[str, dict] = {}
    for path in sorted(folder.glob("journal-*.jsonl")):
        with open(path, encoding="utf-8") as file:
            for line in file:
                results |= json.loads(line) if line.endswith("\n") else {}  # a kill can cut the last line
    return results


def work_through(
    items: list, prepare: Callable, compute: Callable, folder: Path, args: argparse.Namespace
) -> list[dict]:
    """One result for each item (on rank 0), shared out over ranks and kept batch by batch, so that a rerun resumes.

    prepare(items) runs in a worker; compute(its output) gives their results. One with an "error" is tried again later.
    """
    rank, world = rank_and_world()
    # By content, not by the first field, the location: repeats are computed once, and a replaced image again.
    keys = {id(item): fingerprint(item[1:], os.path.getsize(item.image)) for item in items}
    folder.mkdir(parents=True, exist_ok=True)
    done = {key for key, result in read_journal(folder).items() if "error" not in result}
    rows = group_by_image({keys[id(item)]: item for item in items}.values())
    batches = [sum(rows[i : i + args.micro_batch_size], []) for i in range(0, len(rows), args.micro_batch_size)]
    jobs = [job for batch in batches[rank::world] if (job := [item for item in batch if keys[id(item)] not in done])]
    start = time.perf_counter()
    progress = tqdm(total=sum(map(len, jobs)), unit="row", disable=rank > 0)
    with progress, open(folder / f"journal-{time.time_ns()}-{rank}.jsonl", "w", encoding="utf-8") as journal:
        for job, prepared in zip(jobs, prefetch(prepare, jobs, args.workers)):
            finished = {keys[id(item)]: result for item, result in zip(job, compute(prepared))}
            print(json.dumps(finished), file=journal, flush=True)
            progress.update(len(job))
    barrier()
    fresh, seconds = sum(key not in done for key in keys.values()), time.perf_counter() - start
    say(f"{fresh} rows in {seconds:.1f} s, {fresh / seconds:.2f} a second; {len(items) - fresh} were done already")
    results = read_journal(folder) if rank == 0 else {}
    if rank == 0 and not results.keys() >= set(keys.values()):
        raise InputError(f"some ranks' results are not in {folder}; --out must be on a disk that all nodes share")
    return [results[keys[id(item)]] for item in items if rank == 0]


def encode_items(encoder: Encoder, items: list) -> tuple[list[list[Turn] | InputError], dict[str, Image.Image]]:
    """Each pair's two turns (a question's one), or why it has none, and the images. Each is decoded once."""
    images: dict[str, Image.Image] = {}
    encoded: dict[str, tuple[str, dict]] = {}
    turns: list[list[Turn] | InputError] = []
    for item in items:
        try:
            if item.image not in encoded:
                images[item.image], digest = load_image(item.image)
                encoded[item.image] = digest, encode_image(encoder, images[item.image])
            responses = [getattr(item, side) for side in ("chosen", "rejected") if hasattr(item, side)]
            turns.append(encode(encoder, *encoded[item.image], item.prompt, responses or [None]))
        except InputError as error:
            turns.append(error)
    return turns, images


# ---- Scoring ----


def published_preprocessing(architecture: str) -> dict:
    """For a bare weights file, to which open_clip would give OpenAI's crop and colours, even if it is a SigLIP."""
    import open_clip

    keys, tags = ("mean", "std", "interpolation", "resize_mode"), open_clip.list_pretrained_tags_by_model(architecture)
    ways = [{f"image_{key}": open_clip.get_pretrained_cfg(architecture, tag)[key] for key in keys} for tag in tags]
    if any(way != ways[0] for way in ways):
        raise InputError(
            f"published {architecture} models differ in how they prepare images, and a weights file does not say; "
            "put it in a folder with its open_clip_config.json, and give --clip local-dir:FOLDER"
        )
    return ways[0] if ways else {}


def load_clip(name: str, pretrained: str, device: torch.device) -> tuple[Any, Callable, Callable]:
    """(model, image transform, tokenizer) from open_clip."""
    import open_clip  # takes seconds

    options = published_preprocessing(name.replace("/", "-")) if os.path.isfile(pretrained) else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "QuickGELU mismatch")  # open_clip would go on, with wrong cosines
        try:
            tag = None if ":" in name else pretrained  # hf-hub: and local-dir: names bring their own weights
            model, transform = open_clip.create_model_from_pretrained(name, tag, device=device, **options)
            return model.eval(), transform, open_clip.get_tokenizer(name)
        except UserWarning as error:
            raise InputError(f"{error} Add '-quickgelu' to --clip {name}, or take it off.") from error
        except (RuntimeError, ValueError) as error:
            raise InputError(f"cannot load --clip {name} with --clip-pretrained {pretrained}: {error}") from error


def clip_cosines(clip: Any, pixels: Tensor, tokens: Tensor, image_of: Tensor) -> Tensor:
    """Eq. 4: images (B, 3, H, W), texts (S, 77) and each text's image (S,) -> cosines (S,)."""
    device = next(clip.parameters()).device
    distinct, text_of = tokens.unique(dim=0, return_inverse=True)  # so equal texts tie exactly
    # float16, as CLIP was trained: bfloat16's rounding is as large as the gaps between two close responses.
    with torch.autocast("cuda", torch.float16, enabled=device.type == "cuda"):
        images, texts = clip.encode_image(pixels.to(device)), clip.encode_text(distinct.to(device))
    return F.cosine_similarity(images.float()[image_of], texts.float()[text_of])


def prepare_pairs(encoder: Encoder, transform: Any, tokenizer: Any, described: dict, pairs: list[Pair]) -> tuple:
    """The work before the models: (what is known of each pair so far, the VLM's batch, CLIP's inputs)."""
    encoded, images = encode_items(encoder, pairs)
    results, turns, texts, image_of = [], [], [], []
    for pair, both in zip(pairs, encoded):
        if isinstance(both, InputError):
            results.append({"error": str(both)})
            continue
        # CLIP reads far less than this, and is slow on a long word. The space keeps a literal <end_of_text> as text.
        responses = [" ".join(text.split())[:5000] for text in (pair.chosen, pair.rejected)]
        responses = [text.replace("_of_text>", "_of_text >") for text in responses]
        tokens = tokenizer(responses)  # (2, 77): the start of each, as in Section 5.1
        longest = max(len(tokenizer.encode(text, add_special_tokens=True)) for text in responses)
        counts: dict[str, Any] = {
            "prompt_tokens": len(both[0].prompt),
            "chosen_tokens": len(both[0].response),
            "rejected_tokens": len(both[1].response),
            "mllm_cut": any(turn.response[-1] != encoder.end_of_turn for turn in both),
            "clip_cut": longest > tokens.shape[1],
            "clip_identical": torch.equal(*tokens),
        }
        results.append(counts | {"digest": pair_digest(described, *both)})
        turns += both
        texts.append(tokens)
        image_of += [list(images).index(pair.image)] * 2
    if not turns:
        return results, None, None
    pixels = torch.stack([transform(image) for image in images.values()])
    return results, collate(turns, encoder.max_shared), (pixels, torch.cat(texts), torch.tensor(image_of))


@torch.no_grad()
def score_pairs(model: Any, clip: Any, prepared: tuple) -> list[dict]:
    results, batch, clip_inputs = prepared
    if batch is not None:
        cosines, logps = clip_cosines(clip, *clip_inputs).view(-1, 2), response_logprobs(model, batch).view(-1, 2)
        for result, c, m in zip([r for r in results if "error" not in r], cosines.tolist(), logps.tolist()):
            result |= {"clip_chosen": c[0], "clip_rejected": c[1], "clip_gap": c[0] - c[1]}  # Eq. 5
            result |= {"logp_chosen": m[0], "logp_rejected": m[1], "mllm_gap": m[0] - m[1]}  # Eq. 9
            if not math.isfinite(sum(c + m)):
                result["error"] = f"a score is not finite (cosines {c}, log-probs {m})"
    return results


def summarize(rows: list[dict]) -> str:
    gaps = torch.tensor([[row["clip_gap"], row["mllm_gap"]] for row in rows], dtype=torch.float64).T  # (2, N)
    accuracy = dadpo.scorer_accuracy(gaps)
    lines = [f"{len(rows)} pairs", "accuracy        CLIP {:.4f}  VLM {:.4f}".format(*accuracy)]
    if accuracy.any():
        spread = np.percentile(dadpo.difficulty_weights(gaps).numpy(), [0, 25, 50, 75, 100])
        lines.append("fusion weights  CLIP {:.3f}  VLM {:.3f}".format(*dadpo.voting_weights(accuracy)))
        lines.append("beta_hat        min {:.3f}  quartiles {:.3f} {:.3f} {:.3f}  max {:.3f}".format(*spread))
    else:
        lines.append("No scorer prefers any chosen response, so there is no beta_hat. Are chosen and rejected swapped?")
    cut, identical, long = (sum(row[key] for row in rows) for key in ("clip_cut", "clip_identical", "mllm_cut"))
    lines.append(f"CLIP's token limit cut {cut} pairs, and {identical} are identical to CLIP; --max-length cut {long}")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = shared_flags(__doc__, micro_batch_size=8)
    parser.set_defaults(model=DEFAULT_MODEL)
    parser.add_argument("--data", required=True, help="JSON Lines or an array of image, prompt, chosen, rejected")
    parser.add_argument("--out", type=Path, default="scored.jsonl", help="default: %(default)s")
    parser.add_argument("--clip", default="ViT-L-14-336-quickgelu", help="an open_clip model (%(default)s)")
    parser.add_argument("--clip-pretrained", default="openai", help="its weights: a tag or a file (%(default)s)")
    parser.add_argument("--compile", action="store_true", help="torch.compile the language model's layers")
    parser.add_argument("--skip-bad-rows", action="store_true", help="go on without them, and list them in a file")
    args = parser.parse_args(argv)
    args.images = args.images or os.path.dirname(os.path.abspath(args.data))

    if ":" in args.clip and args.clip_pretrained != "openai":
        parser.error(f"--clip {args.clip} brings its own weights, so leave out --clip-pretrained")
    if args.data.endswith(".parquet"):
        raise InputError(f"{args.data}: convert Parquet first: `python -m extras.convert --help` lists the layouts")
    if args.out.is_dir() or args.out.resolve() == Path(args.data).resolve():
        raise InputError(f"--out {args.out} must be a file, and not the one that is read")
    rows, pairs, faults = [], [], []
    for where, row in read_records(args.data):
        try:
            pairs.append(read_pair(where, row, args.images))
            rows.append(row)
        except InputError as error:
            faults.append(str(error))
    if not (args.skip_bad_rows and pairs):
        refuse_rows(faults)
    if not pairs:
        raise InputError(f"{args.data}: no pairs")
    names = "model", "images", "max_tiles", "max_length", "dtype", "clip", "clip_pretrained"
    scoring, data = {"format": 1} | {name: getattr(args, name) for name in names}, {"data": file_hash(args.data)}
    finished: dict = {}
    if args.out.exists() and not args.overwrite:
        finished = next((scoring_of(row) for _, row in read_records(args.out)), {})
        check_same_run(args.out, finished, scoring | data)

    device = start_ranks()
    clip, transform, tokenizer = load_clip(args.clip, args.clip_pretrained, device)
    model, encoder = load_model(args, device)
    scoring |= describe_model(model, encoder)
    if args.clip.startswith("local-dir:") or os.path.isfile(args.clip_pretrained):  # unlike a tag, it can be replaced
        scoring["clip_weights"] = fingerprint(hash_weights(clip), clip.visual.preprocess_cfg)
    if finished:
        check_same_run(args.out, scoring | finished, scoring)  # in what the file records
    bad_rows = Path(f"{args.out}.bad-rows.txt")
    if finished and not bad_rows.exists():  # rows that were skipped get another try
        return say(summarize([row for _, row in read_records(args.out)]) + f"\n{args.out} was finished already")
    encoder = check_model(model, encoder, pairs)
    if args.compile:
        compile_layers(model)
    work = Path(f"{args.out}.unfinished-{fingerprint(scoring)}")  # not the data: work outlives the mending of a row
    if args.overwrite and rank_and_world()[0] == 0 and not (work / code_hash()).exists():  # else it was interrupted
        shutil.rmtree(work, ignore_errors=True)
        write_whole(work / code_hash(), [])
    barrier()
    prepare = partial(prepare_pairs, encoder, transform, tokenizer, scoring)
    results = work_through(pairs, prepare, partial(score_pairs, model, clip), work, args)
    if rank_and_world()[0] > 0:
        return

    faults += [f"{pair.where}: {result['error']}" for pair, result in zip(pairs, results) if "error" in result]
    scored = [row | result | {"scoring": scoring | data} for row, result in zip(rows, results) if "error" not in result]
    if faults:
        write_whole(bad_rows, (fault + "\n" for fault in faults))
        say(f"{len(faults)} bad row(s) are listed in {bad_rows}")
    if not (args.skip_bad_rows and scored):
        refuse_rows(faults, "; the others are kept, so mend these or add --skip-bad-rows, and run again")
    write_whole(args.out, (json.dumps(row) + "\n" for row in scored))
    (work / code_hash()).unlink(missing_ok=True)  # finished, so the next --overwrite starts anew
    if not faults:
        bad_rows.unlink(missing_ok=True)
        shutil.rmtree(work)
    say(f"{summarize(scored)}\nwrote {args.out}")


if __name__ == "__main__":
    run(main)
