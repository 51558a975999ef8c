"""What differs among the families of VLMs: their tiles, their projectors, LLaVA-1.5's recipe."""

import math
import re

lazy from tokenizers import Regex, normalizers
lazy from transformers import (
    LlavaImageProcessor,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
    ProcessorMixin,
)

from vlmkit import templates
from vlmkit.chat import LLAVA_SYSTEM, LLAVA_TEMPLATE
from vlmkit.errors import InputError
from vlmkit.shared_row import Model

PROJECTORS = r"multi_modal_projector|connector|visual\.merger|visual\.deepstack_merger_list\.\d+"
# Special tokens that belong to what is said: Qwen's and InternVL's boxes, and reasoning.
CONTENT_TOKENS = r"<\|(box|quad|object_ref)_(start|end)\|>|</?(box|quad|ref|think)>"
# The classes in which the authors publish, and what transformers loads in their place.
ORIGINAL_LAYOUTS = {
    r"Llava\w+ForCausalLM": "its llava-hf conversion, such as llava-hf/llava-1.5-7b-hf",
    r"InternVLChatModel": "its -hf conversion, such as OpenGVLab/InternVL3-8B-hf",
}


def check_config(name: str, config: dict) -> None:
    """Refuse, by its config.json, a checkpoint that cannot load or that LoRA would partly miss."""
    for architecture in config.get("architectures") or []:
        for pattern, conversion in ORIGINAL_LAYOUTS.items():
            if re.fullmatch(pattern, architecture):
                cause = f"is in its authors' own layout ({architecture})"
                raise InputError(f"{name} {cause}; use {conversion}")
    quantization = config.get("quantization_config")
    if quantization and not quantization.get("load_in_4bit"):
        cause = f"is quantized with {quantization.get('quant_method')}"
        raise InputError(f"{name} {cause}; use the full model, or bitsandbytes' 4 bits")


def is_llava_15(processor: ProcessorMixin, config: PreTrainedConfig) -> bool:
    """By its template too, since other models have the same class."""
    prompt = templates.render(processor, as_prompt=True).removeprefix(LLAVA_SYSTEM + " ")
    has_template = prompt == f"USER: <image>\n{templates.QUESTION} ASSISTANT:"
    has_class = config.model_type == "llava" and config.get_text_config().model_type == "llama"
    return has_template and has_class


def use_llava_15_recipe(processor: ProcessorMixin) -> None:
    """It was tuned with a system text and on images padded to a square. llava-hf has neither."""
    processor.chat_template = LLAVA_TEMPLATE
    padded = processor.image_processor.to_dict() | {"do_pad": True}
    processor.image_processor = LlavaImageProcessor.from_dict(padded)

    # llava-hf's tokenizer puts a space after every special token. LLaVA's own does so after the
    # image, but not in "</s>USER:".
    if normalized(processor.tokenizer, "USER:") == "▁USER:":
        backend = processor.tokenizer.backend_tokenizer
        no_space = normalizers.Replace(Regex(r"\A▁USER:"), "USER:")
        backend.normalizer = normalizers.Sequence([backend.normalizer, no_space])


def normalized(tokenizer: PreTrainedTokenizerFast, text: str) -> str:
    """The text as the tokenizer sees it after a special token. "▁" is SentencePiece's space."""
    normalizer = tokenizer.backend_tokenizer.normalizer if tokenizer.is_fast else None
    return normalizer.normalize_str(text) if normalizer else text


def cap_tiles(processor: ProcessorMixin, config: PreTrainedConfig, max_tiles: int) -> None:
    """Let an image have at most `max_tiles` tiles, whatever the family calls that."""
    images = processor.image_processor
    if hasattr(images, "do_image_splitting"):  # SmolVLM: the largest square grid that fits
        images.do_image_splitting = max_tiles >= 4
        if images.do_image_splitting:
            side = math.isqrt(max_tiles) * images.max_image_size["longest_edge"]
            images.size.longest_edge = min(images.size.longest_edge, side)
    elif hasattr(images, "image_grid_pinpoints"):  # LLaVA-NeXT and OneVision
        side = config.vision_config.image_size
        area = max_tiles * side**2
        grids = [grid for grid in images.image_grid_pinpoints if math.prod(grid) <= area]
        images.image_grid_pinpoints = grids or [[side, side]]
        config.image_grid_pinpoints = images.image_grid_pinpoints
    elif hasattr(images, "max_patches"):  # InternVL
        images.max_patches = min(images.max_patches, max_tiles)
    elif hasattr(images, "merge_size"):  # Qwen has no tiles, so 256 tokens count as one
        area = max_tiles * 256 * (images.patch_size * images.merge_size) ** 2
        images.size.longest_edge = min(images.size.longest_edge, area)  # its "edges" are areas
        images.size.shortest_edge = min(images.size.shortest_edge, area)
    elif not (images.size.height or getattr(images, "do_center_crop", False)):  # not one tile
        kind = type(images).__name__
        raise InputError(f"--max-tiles does not know how to cap {kind}; leave it out")


def sliding_window(config: PreTrainedConfig) -> float:
    """How far back the language model's most short-sighted layer sees."""
    text_config = config.get_text_config()
    layer_types = getattr(text_config, "layer_types", ["sliding_attention"])
    window = getattr(text_config, "sliding_window", None)
    if window and "sliding_attention" in layer_types:
        return window
    return math.inf


def is_projector(module_name: str) -> bool:
    return bool(re.fullmatch(rf"model\.({PROJECTORS})", module_name))


def projector_names(model: Model) -> list[str]:
    """The modules between the vision tower and the language model."""
    names = [name for name, _ in model.named_modules() if is_projector(name)]
    if not names:
        raise InputError(f"cannot tell which module of {type(model).__name__} is its projector")
    return names
