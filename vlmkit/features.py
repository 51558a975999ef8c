"""Keeping the outputs of the frozen vision tower and projector, so that a photo passes them once.

An entry is named by all that went into it: the pixels, and the weights as they are at that moment.
So one folder serves any models, adapters and jobs, and an entry is never out of date. Each image
is computed on its own, so that its rounding does not depend on the batch that first held it.
"""

import hashlib
import inspect
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
lazy from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlmkit import files, identity
from vlmkit.adapters import FrozenLoRA
from vlmkit.errors import InputError
from vlmkit.identity import ModelId
from vlmkit.shared_row import Model

# The model types whose batches `split_images` can take apart.
MODEL_TYPES = {
    *("llava", "llava_next", "llava_onevision", "internvl", "idefics3", "smolvlm", "gemma3"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"),
}
IMAGES_IN_MEMORY = 16
IRRELEVANT_ARGUMENTS = {"use_cache", "return_dict"}

Entry = dict[str, Tensor]  # one image's features


def cache(model: Model, model_id: ModelId, folder: Path | None) -> None:
    """From now on, look image features up in `folder`, or with None in memory."""
    if model.config.model_type in MODEL_TYPES:
        model.base_model.get_image_features = CachedFeatures(model.base_model, model_id, folder)
    elif folder:
        kind = model.config.model_type
        raise InputError(f"--feature-cache does not know {kind} models; leave it out")


@contextmanager
def cached(model: Model, model_id: ModelId, folder: Path | None) -> Iterator[None]:
    """The same for this block alone, on a model that has no cache."""
    cache(model, model_id, folder)
    try:
        yield
    finally:
        vars(model.base_model).pop("get_image_features", None)


class CachedFeatures:
    """Stands in for `get_image_features`.

    A closure would not do: a deep copy of the model would go on using the original's weights.
    """

    def __init__(self, model: Model, model_id: ModelId, folder: Path | None) -> None:
        self.model = model
        self.model_id = model_id
        self.folder = folder
        self.memory: dict[str, Entry] = {}
        self.weights_state: list | None = None
        self.weights_hash = ""

    @property
    def __signature__(self) -> inspect.Signature:  # `generate` picks its arguments by this
        return inspect.signature(type(self.model).get_image_features.__get__(self.model))

    def compute(self, arguments: dict) -> BaseModelOutputWithPooling:
        return type(self.model).get_image_features(self.model, **arguments, return_dict=True)

    def __call__(self, *args: object, **kwargs: object) -> BaseModelOutputWithPooling:
        arguments = {}
        for name, value in (dict(zip(self.__signature__.parameters, args)) | kwargs).items():
            default = getattr(self.model.config, name, None)  # some callers pass it, some do not
            matters = isinstance(value, Tensor) or value not in (None, default)
            if matters and name not in IRRELEVANT_ARGUMENTS:
                arguments[name] = value

        weights_hash = self.hash_weights()
        if weights_hash is None:
            return self.compute(arguments)

        entries = []
        for image in split_images(arguments):
            key = hash_image(image, weights_hash)
            entry = self.load(key)
            if entry is None:
                entry = to_entry(self.compute(image))
                self.save(key, entry)
            entries.append(entry)
        return from_entries(entries)

    def hash_weights(self) -> str | None:
        """Of all but the language model, adapters included. None if the cache must stand aside."""
        decoder = self.model.get_decoder()
        vision = nn.ModuleList(part for part in self.model.children() if part is not decoder)
        vision.append(nn.ParameterList(self.model.parameters(recurse=False)))

        trains = any(weight.requires_grad for weight in vision.parameters())
        # Under FSDP, a rank that skipped the tower would leave the others waiting for its shard.
        sharded = any(hasattr(module, "unshard") for module in self.model.modules())
        if trains or sharded:
            self.weights_state = None
            return None

        # Hashing takes a while, so it is repeated only if a tensor was added, replaced or written.
        scales = [module.scale for module in vision.modules() if isinstance(module, FrozenLoRA)]
        state = [(weight.data_ptr(), weight._version) for weight in vision.parameters()] + scales
        if state != self.weights_state:
            tensors = identity.tensor_hashes(vision)
            self.weights_hash = identity.fingerprint(self.model_id.weights, tensors, scales)
            self.weights_state = state
        return self.weights_hash

    def load(self, key: str) -> Entry | None:
        if self.folder is None:
            return self.memory.get(key)
        try:
            entry = safetensors.torch.load(entry_path(self.folder, key).read_bytes())
        except FileNotFoundError, safetensors.SafetensorError:  # the latter: a cut-off copy
            return None
        return {name: tensor.to(self.model.device) for name, tensor in entry.items()}

    def save(self, key: str, entry: Entry) -> None:
        if self.folder is None:
            self.memory[key] = entry
            if len(self.memory) > IMAGES_IN_MEMORY:
                del self.memory[next(iter(self.memory))]  # the oldest
            return
        # Another rank or job may be writing the same entry, so each has a name of its own at first.
        path = entry_path(self.folder, key)
        own = path.with_suffix(f".{uuid.uuid4().hex}")
        files.write_atomic(own, safetensors.torch.save(entry))
        own.replace(path)


def entry_path(folder: Path, key: str) -> Path:
    return folder / key[:2] / f"{key}.safetensors"


def split_images(arguments: dict) -> list[dict]:
    """A batch's arguments -> each image's. For InternVL, each tile counts as an image."""
    pixels = arguments["pixel_values"]
    if "image_grid_thw" in arguments:  # Qwen lists the patches of all images in one run
        pixels_of = pixels.split(arguments["image_grid_thw"].prod(dim=1).tolist())
    else:
        pixels_of = pixels.split(1)

    images = []
    for number, own_pixels in enumerate(pixels_of):
        image = dict(arguments)
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                image[name] = value[number : number + 1]
        image["pixel_values"] = own_pixels
        images.append(image)
    return images


def hash_image(arguments: dict, weights_hash: str) -> str:
    device = arguments["pixel_values"].device.type  # each kind rounds in its own way
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    digest = hashlib.sha256(f"{weights_hash} {device} {autocast}".encode())
    for name, value in sorted(arguments.items()):
        if not isinstance(value, Tensor):
            digest.update(f"{name} {value}".encode())
            continue
        value = value.cpu()
        # Tiles of zeros only pad an image to the largest of its batch.
        while value.ndim >= 4 and value.shape[1] > 1 and not value[:, -1].any():
            value = value[:, :-1]
        digest.update(f"{name} {value.dtype} {list(value.shape)}".encode())
        digest.update(value.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def to_entry(output: BaseModelOutputWithPooling) -> Entry:
    """Some families return their images' features stacked in a tensor, the others in a list."""
    features = output["pooler_output"]
    entry = {"stacked": features} if isinstance(features, Tensor) else {"listed": features[0]}
    for level, extra in enumerate(output.get("deepstack_features", [])):  # Qwen3-VL
        entry[f"deepstack {level}"] = extra[0]
    return {name: tensor.contiguous() for name, tensor in entry.items()}


def from_entries(entries: list[Entry]) -> BaseModelOutputWithPooling:
    def of_each(name: str) -> list[Tensor]:
        return [entry[name] for entry in entries]

    output = BaseModelOutputWithPooling()
    if "stacked" in entries[0]:
        output["pooler_output"] = torch.cat(of_each("stacked"))
    else:
        output["pooler_output"] = of_each("listed")
    levels = len(entries[0]) - 1
    if levels:
        output["deepstack_features"] = [of_each(f"deepstack {level}") for level in range(levels)]
    return output
