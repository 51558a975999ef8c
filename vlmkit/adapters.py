"""Saved LoRA adapters in PEFT's format: reading one, running it frozen, and writing one."""

import re
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from transformers.conversion_mapping import get_model_conversion_mapping
lazy from transformers.core_model_loading import WeightRenaming, rename_source_key

from vlmkit import families, files, four_bit, identity, outputs
from vlmkit.errors import InputError
from vlmkit.ranks import print0
from vlmkit.shared_row import Model

WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."

# These save the same tensors as plain LoRA, but compute otherwise or alter the base weights.
VARIANT_KEYS = (
    "use_rslora",
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
)
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "orthogonal", "eva", "mica", "nora")


class Adapter(NamedTuple):
    rank: int
    alpha: float
    tensors: dict[str, Tensor]  # under PEFT's names
    copied_modules: list[str]  # trained in full: PEFT's `modules_to_save`


class FrozenLoRA(nn.Module):
    """A finished train.LoRA. It stays unmerged: in bfloat16, merging would round it away."""

    def __init__(self, unadapted: nn.Module, a: Tensor, b: Tensor, scale: float) -> None:
        super().__init__()
        self.unadapted = unadapted
        self.a = nn.Parameter(a, requires_grad=False)  # (R, in)
        self.b = nn.Parameter(b, requires_grad=False)  # (out, R)
        self.scale = scale

    @property
    def weight(self) -> Tensor:  # some vision towers look up a layer's dtype here
        return self.unadapted.get_parameter("weight")

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)  # (tokens, in)
        low_rank = F.linear(tokens, self.a.to(x.dtype))  # (tokens, R)
        y = self.unadapted(tokens).addmm(low_rank, self.b.to(x.dtype).T, alpha=self.scale)
        return y.unflatten(0, x.shape[:-1])


class FrozenCopy(nn.Module):
    """A projector that an adapter replaces in full. In float32, since its update is small too."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.trained = four_bit.unpacked_copy(module, torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        return self.trained(x.float()).to(x.dtype)


class TrainedCopy(FrozenCopy):
    """Such a copy while it trains. Switched off, as by train.lora_disabled, the original runs."""

    def __init__(self, base: nn.Module) -> None:
        super().__init__(base)
        self.trained.requires_grad_(True)
        self.base = base
        self.switched_on = True

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if self.switched_on else self.base(x)


def add_copies(model: Model, names: list[str]) -> None:
    for name in names:
        model.set_submodule(name, TrainedCopy(model.get_submodule(name)))


# ---- Reading ----


def require_adapter(folder: Path) -> None:
    if (folder / WEIGHTS).exists():
        return
    if (folder / "config.json").exists():
        raise InputError(f"there is no {folder / WEIGHTS}; it is a whole model, for --model")
    raise InputError(f"there is no {folder / WEIGHTS}")


def base_model_name(folder: Path) -> str:
    trained_on = outputs.read_settings(folder).get("model")
    config = files.read_json(folder / CONFIG)
    return trained_on or files.require(folder / CONFIG, config, "base_model_name_or_path")


def adapter_hash(folder: Path) -> str:
    return identity.file_hash(folder / WEIGHTS)


def check_base(folder: Path, model_name: str, base_hash: str | None) -> None:
    """An adapter belongs on the weights that it was trained on, and on no others."""
    trained = outputs.read_settings(folder)
    made = outputs.read_settings(Path(model_name))
    held = adapter_hash(folder), trained.get("adapter_hash")  # a second round holds the first
    if made.get("written_by") == "merge" and made["adapter_hash"] in held:
        cause = f"{model_name} has {folder}, or its first round, merged into it already"
        raise InputError(f"{cause}; leave out --adapter or --model")
    if trained.get("base_hash") in (None, base_hash):
        return
    if trained.get("model") == model_name:
        raise InputError(
            f"{model_name} has changed since {folder} was trained on it; give the old --model"
        )
    if four_bit.HASH_PREFIX in f"{base_hash} {trained['base_hash']}":
        cause = "4-bit weights cannot show whether that is the same model"
        print0(f"note: {folder} was trained on {trained.get('model')}, and {cause}")
        return
    raise InputError(
        f"{model_name} has other weights than {trained.get('model')}, on which {folder} was "
        "trained. A merged model needs no --adapter"
    )


def read(folder: Path) -> Adapter:
    path = folder / CONFIG
    config = files.read_json(path)
    variants = [key for key in VARIANT_KEYS if config.get(key)]
    for key, plain in ("peft_type", "LORA"), ("bias", "none"):
        if config.get(key, plain) != plain:
            variants.append(f"{key} {config[key]}")
    initialization = config.get("init_lora_weights", True)
    if initialization not in PLAIN_INITIALIZATIONS:
        variants.append(f"init_lora_weights {initialization}")
    if variants:
        raise InputError(f"{folder} uses {variants[0]}, and only plain LoRA is supported")
    return Adapter(
        rank=files.require(path, config, "r", kind=int),
        alpha=files.require(path, config, "lora_alpha", kind=int | float),
        tensors=safetensors.torch.load_file(folder / WEIGHTS),
        copied_modules=config.get("modules_to_save") or [],
    )


def lora_layers(adapter: Adapter) -> list[str]:
    """The names, in the model, of the layers that the adapter's tensors belong to."""
    names = []
    for key in adapter.tensors:
        if key.endswith(".lora_A.weight"):
            names.append(key.removeprefix(PEFT_PREFIX).removesuffix(".lora_A.weight"))
    return names


def lora_keys(layer: str) -> tuple[str, str]:
    return f"{PEFT_PREFIX}{layer}.lora_A.weight", f"{PEFT_PREFIX}{layer}.lora_B.weight"


def under_todays_names(model: Model, adapter: Adapter) -> Adapter:
    """With the names that the model has in this transformers, and copied modules named in full."""
    modules = dict(model.named_modules())
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    tensors = {}
    for key, tensor in adapter.tensors.items():
        name = key.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")
        if re.sub(r"(\.lora_[AB])?\.\w+$", "", name) not in modules:
            name, _ = rename_source_key(name, renamings, [])
        tensors[PEFT_PREFIX + name] = tensor

    # PEFT takes any ending of a module's name.
    endings = tuple(f".{ending}" for ending in adapter.copied_modules)
    copied = []
    for name, module in modules.items():
        if f".{name}".endswith(endings) and list(module.parameters()):
            copied.append(name)
    return adapter._replace(tensors=tensors, copied_modules=copied)


@torch.no_grad()
def attach(model: Model, adapter: Adapter) -> Adapter:
    """Every tensor must find its place: a skipped one would pass for a trained model.

    Returns the adapter under the model's own names.
    """
    adapter = under_todays_names(model, adapter)
    unused = dict(adapter.tensors)
    modules = dict(model.named_modules())
    base_weights = dict(model.named_parameters(remove_duplicate=False))

    def take(key: str, shape: tuple[int, ...]) -> Tensor:
        if key not in unused or unused[key].shape != shape:
            raise InputError(f"the adapter does not fit this model, which needs {key} {shape}")
        return unused.pop(key).to(model.device)

    for name in lora_layers(adapter):
        linear = modules.get(name)
        if isinstance(linear, nn.Linear):
            key_a, key_b = lora_keys(name)
            a = take(key_a, (adapter.rank, linear.in_features))
            b = take(key_b, (linear.out_features, adapter.rank))
            model.set_submodule(name, FrozenLoRA(linear, a, b, adapter.alpha / adapter.rank))
    for name in adapter.copied_modules:
        if families.is_projector(name):
            replacement: nn.Module = FrozenCopy(modules[name])
            full_copy = replacement.get_submodule("trained")
        else:  # a copy, since an LM head may share its weight with the embeddings
            replacement = full_copy = four_bit.unpacked_copy(modules[name], model.dtype)
        for key, weight in full_copy.named_parameters():
            weight.copy_(take(f"{PEFT_PREFIX}{name}.{key}", tuple(weight.shape)))
        model.set_submodule(name, replacement)

    # Beside LoRA on the LM head, PEFT saves that head and the embeddings as they were.
    for key, tensor in unused.items():
        base_weight = base_weights.get(key.removeprefix(PEFT_PREFIX))
        if base_weight is None:
            raise InputError(f"the adapter does not fit this model's linear layers: it has {key}")
        if not is_same_weight(base_weight.cpu(), tensor):
            raise InputError(f"the adapter does not fit this model, whose {key} is another")
    used = {key: tensor for key, tensor in adapter.tensors.items() if key not in unused}
    return adapter._replace(tensors=used)


def is_same_weight(first: Tensor, second: Tensor) -> bool:
    """But for rounding to 16 bits."""
    if first.shape != second.shape:
        return False
    return torch.allclose(first.float(), second.float(), rtol=1e-2, atol=1e-6)


# ---- Writing ----


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that train, under PEFT's names."""
    weights: dict[str, Tensor] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weights[PEFT_PREFIX + re.sub(r"\.(trained|unadapted)\.", ".", name)] = weight
    return weights


def in_training(model: nn.Module, rank: int, alpha: float) -> Adapter:
    """The adapter that is being trained. It holds the live tensors, so it follows each step."""
    copied_modules = [name for name, part in model.named_modules() if isinstance(part, TrainedCopy)]
    return Adapter(rank, alpha, trained_weights(model), copied_modules)


@torch.no_grad()
def stack(earlier: Adapter, later: Adapter) -> Adapter:
    """One adapter that does what the two do together: B1 A1 + B2 A2 = [B1 B2] [A1; A2].

    Its rank is the sum of theirs, with zeros on a layer that only one of them has.
    """
    for name in earlier.copied_modules:
        if any(f"{layer}.".startswith(f"{name}.") for layer in lora_layers(later)):
            raise InputError(f"LoRA cannot train on an adapter's copy of {name}; merge that first")

    rank = earlier.rank + later.rank
    scale = later.alpha / later.rank
    tensors = earlier.tensors | later.tensors
    stacked: dict[str, Tensor] = {}
    for adapter, start in (earlier, 0), (later, earlier.rank):
        own = slice(start, start + adapter.rank)
        for layer in lora_layers(adapter):
            key_a, key_b = lora_keys(layer)
            a, b = adapter.tensors[key_a].cpu(), adapter.tensors[key_b].cpu()
            stacked.setdefault(key_a, torch.zeros(rank, a.shape[1]))[own] = a
            rescaled_b = b.float() * (adapter.alpha / adapter.rank / scale)
            stacked.setdefault(key_b, torch.zeros(b.shape[0], rank))[:, own] = rescaled_b
    copied_modules = earlier.copied_modules + later.copied_modules
    return Adapter(rank, scale * rank, tensors | stacked, copied_modules)


def peft_config(adapter: Adapter, model_name: str) -> dict:
    patterns = set()
    for layer in lora_layers(adapter):
        patterns.add(re.sub(r"\.\d+\\\.", r".\\d+\\.", re.escape(layer)))  # any layer's number
    return {
        "peft_type": "LORA",
        "base_model_name_or_path": model_name,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": 0.0,
        "target_modules": "|".join(sorted(patterns)),
        "modules_to_save": adapter.copied_modules or None,
    }


def to_bytes(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(tensors, metadata={"format": "pt"})
