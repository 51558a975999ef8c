"""Loading a frozen VLM, and checking at start-up that our fast path is right for it."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.checkpoint import checkpoint
lazy from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    PreTrainedConfig,
)

from vlmkit import (
    adapters,
    families,
    features,
    four_bit,
    identity,
    machine,
    outputs,
    shared_row,
    tokens,
)
from vlmkit.chat import chat_messages
from vlmkit.errors import InputError
from vlmkit.identity import ModelId
from vlmkit.ranks import print0
from vlmkit.shared_row import Model, Turn
from vlmkit.tokens import Encoder

CONFIG = "config.json"
DEFAULT_MODEL = "llava-hf/llava-1.5-7b-hf"
PROBE_PROMPT = "Describe this image."
PROBE_RESPONSE = "There is a small red bus next to two old houses in the image."


class ModelChoice(NamedTuple):
    """What the user asked for. None leaves the choice to `resolve`."""

    name: str | None = None
    adapter: Path | None = None
    dtype: str | None = None
    max_tiles: int | None = None
    max_length: int | None = None
    feature_cache: Path | None = None


class VLM(NamedTuple):
    model: Model  # frozen, with the chosen adapter on it
    encoder: Encoder
    choice: ModelChoice  # resolved
    id: ModelId
    base_hash: str | None
    adapter: adapters.Adapter | None = None  # the chosen one, under this model's names


def resolve(choice: ModelChoice) -> ModelChoice:
    """Fill in what the adapter's or the model's folder recorded, then defaults. Loads nothing."""
    name = choice.name
    if choice.adapter:
        adapters.require_adapter(choice.adapter)
        name = name or adapters.base_model_name(choice.adapter)
    name = name or DEFAULT_MODEL
    folder = Path(name)
    if (folder / adapters.CONFIG).exists() and not (folder / CONFIG).exists():
        raise InputError(f"{folder} is an adapter: give it as --adapter, or use extras.merge")

    made_in_float32 = outputs.read_settings(folder).get("dtype") == "float32"  # merged or tuned
    if made_in_float32 and choice.dtype == "bfloat16":
        cause = "was made in float32, and bfloat16 would round its update away"
        raise InputError(f"{folder} {cause}; use --dtype float32")
    dtype = choice.dtype or ("float32" if made_in_float32 else machine.default_dtype())

    trained = outputs.read_settings(choice.adapter or folder)
    max_tiles = choice.max_tiles or trained.get("max_tiles")
    return choice._replace(name=name, dtype=dtype, max_tiles=max_tiles)


def settings(vlm: VLM) -> dict:
    """What decides this model's log-probs and answers, for `outputs.Output.settings`."""
    tokenizer = vlm.encoder.processor.tokenizer
    template = getattr(vlm.encoder.processor, "chat_template", tokenizer.chat_template)
    generation = vlm.model.generation_config
    text_settings = identity.fingerprint(
        template, tokenizer.get_vocab(), generation.eos_token_id, generation.repetition_penalty
    )
    return vlm.id._asdict() | {"text_settings": text_settings, "max_length": vlm.choice.max_length}


def notes(vlm: VLM) -> dict:
    """What a later command needs to load this model again, for `outputs.Output.notes`."""
    return {
        "model": vlm.choice.name,
        "adapter": os.path.abspath(vlm.choice.adapter) if vlm.choice.adapter else None,
        "max_tiles": vlm.choice.max_tiles,
        "base_hash": vlm.base_hash,
        "device": vlm.model.device.type,
    }


# ---- Loading ----


@contextmanager
def naming_load_errors(flag: str, name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:  # transformers' message names the package
        raise InputError(f"cannot load {flag} {name}: {' '.join(str(error).split())}") from error
    except (OSError, ValueError) as error:
        where = "" if os.path.isdir(name) else " from the hub, and there is no such folder"
        raise InputError(f"cannot load {flag} {name}{where}: {error!s:.1000}") from error


def load_weights(auto_class: type, name: str, dtype: str, device: torch.device) -> Model:
    """A frozen model, with every weight there and no code from the hub."""
    model, report = auto_class.from_pretrained(  # type: ignore[attr-defined]
        name,
        dtype=dtype,
        trust_remote_code=False,
        use_kernels=False,  # left alone, transformers fetches kernels from the hub and runs them
        output_loading_info=True,
    )
    if report["missing_keys"]:
        examples = sorted(report["missing_keys"])[:3]
        raise InputError(f"{name} lacks weights, which would be random: {examples}")
    four_bit.set_up(model, getattr(torch, dtype))
    # It stays in eval mode, the one switch that turns every kind of dropout off.
    return model.to(device).eval().requires_grad_(False)


def load_encoder(choice: ModelChoice) -> Encoder:
    """For a resolved choice. It loads no weights."""
    with naming_load_errors("--model", str(choice.name)):
        families.check_config(str(choice.name), PreTrainedConfig.get_config_dict(choice.name)[0])
        processor = AutoProcessor.from_pretrained(choice.name, trust_remote_code=False)
        config = AutoConfig.from_pretrained(choice.name, trust_remote_code=False)

    try:
        if not all(getattr(processor, key, None) for key in ("chat_template", "image_token")):
            raise InputError("its processor has no chat template or no image token")
        if families.is_llava_15(processor, config):
            families.use_llava_15_recipe(processor)
        max_length = choice.max_length or config.get_text_config().max_position_embeddings
        # Our mask replaces the model's own, window and all, so longer turns must go one to a row.
        encoder = tokens.make_encoder(processor, max_length, families.sliding_window(config))
    except InputError as error:
        raise InputError(f"{choice.name} is not supported: {error}") from error
    if choice.max_tiles:
        families.cap_tiles(processor, config, choice.max_tiles)
    return encoder


def load_vlm(choice: ModelChoice, device: torch.device, photos: Iterable[str] = ()) -> VLM:
    """The start-up check runs on the first usable one of `photos`."""
    choice = resolve(choice)
    name = str(choice.name)
    print0(f"loading {name} on {device.type} in {choice.dtype}")
    encoder = load_encoder(choice)  # first, since it finds most reasons to refuse a model
    with naming_load_errors("--model", name):
        model = load_weights(AutoModelForImageTextToText, name, str(choice.dtype), device)
    if choice.max_tiles:  # some families keep their tiles in the model's config too
        families.cap_tiles(encoder.processor, model.config, choice.max_tiles)
    model_id = identity.model_id(model, encoder.processor.image_processor.to_json_string())
    vlm = VLM(model, encoder, choice._replace(adapter=None), model_id, identity.base_hash(model))

    # The check shows the model one image four times.
    with features.cached(model, model_id, choice.feature_cache):
        vlm = vlm._replace(encoder=check_on_first_photo(model, encoder, photos))
    if choice.adapter:
        vlm = with_adapter(vlm, choice.adapter)
    if choice.feature_cache:
        features.cache(model, vlm.id, choice.feature_cache)
    return vlm


def with_adapter(vlm: VLM, folder: Path) -> VLM:
    """Put a saved adapter on the model, frozen and in place."""
    adapters.check_base(folder, str(vlm.choice.name), vlm.base_hash)
    adapter = adapters.attach(vlm.model, adapters.read(folder))
    trained = outputs.read_settings(folder)
    if trained.get("max_tiles", vlm.choice.max_tiles) != vlm.choice.max_tiles:
        before = f"{folder} was trained with max_tiles {trained['max_tiles']}"
        print0(f"note: {before}, and runs here with {vlm.choice.max_tiles}")
    return vlm._replace(
        choice=vlm.choice._replace(adapter=folder),
        adapter=adapter,
        id=vlm.id._replace(adapter_hash=adapters.adapter_hash(folder), adapter_alpha=adapter.alpha),
    )


def save(model: Model, encoder: Encoder, folder: Path, state_dict: dict | None = None) -> None:
    """Into a folder that `outputs.begin` holds. One that has its config.json is whole."""
    staging = outputs.stage(folder)
    model.save_pretrained(staging, state_dict=state_dict)
    encoder.processor.save_pretrained(staging)
    for path in staging.glob("*.safetensors"):  # that library lets only the owner read its files
        shutil.copymode(staging / CONFIG, path)
    outputs.publish(folder, last=CONFIG)


def checkpoint_activations(model: Model) -> None:
    """Compute each layer again in the backward pass. transformers' switch needs train mode."""
    for layer in model.get_decoder().layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def compile_layers(model: Model) -> None:
    """Fuse the norms, rotations and gates between the matrix products."""
    for layer in model.get_decoder().layers:
        layer.compile(dynamic=True)


# ---- The start-up check ----


def check_on_first_photo(model: Model, encoder: Encoder, paths: Iterable[str]) -> Encoder:
    """Our tokens must be the processor's own, and our rows right."""
    for path in paths:
        try:
            photo = tokens.encode_photo(encoder, path)
            turn = tokens.encode_prompt(encoder, photo, PROBE_PROMPT)
        except InputError:
            continue  # the main pass names this photo's rows

        messages = chat_messages(PROBE_PROMPT)
        messages[0]["content"][0]["image"] = photo.image
        own = encoder.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True
        )
        if turn.prompt != list(map(int, own["input_ids"][0])):
            cause = "its processor merges image and text tokens"
            raise InputError(f"{model.name_or_path} is not supported: {cause}")
        return check_rows(model, encoder, turn)
    return encoder


def check_rows(model: Model, encoder: Encoder, turn: Turn) -> Encoder:
    """The encoder, set to one turn a row if the model gets the shared row wrong."""
    name = model.name_or_path
    words = sorted(set(tokens.encode_response(encoder, PROBE_RESPONSE)))
    if shared_row.can_share_rows(model, turn, words):
        if encoder.max_shared < encoder.max_length:
            window = f"the sliding window of {encoder.max_shared} tokens"
            print0(f"Turns longer than {window} run one response a row.")
        return encoder
    if not shared_row.can_run_alone(model, turn, words):
        raise InputError(f"{name} is not supported: its logits are not its LM head's output")
    print0(f"{name} fails the shared-row check, so it runs one response a row: right, but slower.")
    return encoder._replace(max_shared=0)
