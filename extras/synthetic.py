"""Seeded random models of the real classes, built offline, for the speed benchmark and the tests.

Speed and exactness depend on a model's shape and not on what it has learnt, so neither needs a
download.
"""

import itertools
import json
import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
lazy import open_clip
lazy import transformers

from vlmkit.errors import InputError
from vlmkit.shared_row import Model

_TEXT = """
Yes No yes no Is Are What Where How Describe Answer Please A An The There This It In On Two a an the
there this that these it its they their is are was has have can be not and or but with without of in
on at to by for from near next under over behind above below beside between front back left right
top middle side around image picture photo scene detail question answer word single shows see seen
appears looks many some few several other one two three four five six each both all very also while
which who what red blue green yellow black white brown gray orange pink dark bright small large big
tall short long old young new open empty full round square wooden metal clear busy quiet sunny
person people man woman child boy girl dog cat bird horse sheep cow bear zebra fish car bus train
truck boat bike plane road street sign light bench bridge building house wall door window floor roof
table chair couch bed desk lamp clock book phone laptop screen bag hat shirt coat tie ball kite
board cup bowl plate fork knife spoon bottle glass pizza cake apple banana bread food sink oven
kitchen room tree grass field sky cloud sun water beach sand snow hill park flower plant rock river
city day night sitting standing walking running holding eating playing riding lying flying wearing
parked placed circle triangle star shape color line corner
"""
WORDS = tuple(_TEXT.split())

LLAMA_7B = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}  # the rest is Llama's default
VIT_L = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}

# As llava-hf/llava-1.5-7b-hf renders a chat: no default system text, no BOS, and a space where
# </s> belongs.
LLAVA_TEMPLATE = (
    "{% for turn in messages %}"
    "{% if turn.role != 'system' %}{{ turn.role | upper }}: {% endif %}"
    "{% for part in turn.content if part.type == 'image' %}<image>\n{% endfor %}"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text }} {% endfor %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def bpe(specials: list[str], byte_level: bool) -> dict:
    """The `vocab` and `merges` of a tokenizer with every byte, and " word" for each of WORDS.

    The merges are written down, since a trainer breaks ties differently in each version.
    """
    if byte_level:
        space, newline = "Ġ", "Ċ"
        alphabet = sorted(ByteLevel.alphabet())
    else:
        space, newline = "▁", "\n"
        alphabet = [f"<0x{byte:02X}>" for byte in range(256)]
        alphabet += [space, newline, *string.ascii_letters, *string.digits, *string.punctuation]

    # Words with their space rank first, so that no other merge can cut into one.
    pieces = [space + word for word in WORDS]
    pieces += ["Yes", "No", "yes", "no", "system", "user", "assistant"]
    if byte_level:  # as in Qwen, so that tokens depend on where a prompt is cut from its answer
        pieces += [newline + newline, space + newline, "." + newline]

    # A piece grows a letter at a time from its left end.
    steps = []
    for piece in pieces:
        steps += [(piece[:length], piece[length]) for length in range(1, len(piece))]
    merges = list(dict.fromkeys(steps))
    tokens = dict.fromkeys(specials + alphabet + [left + right for left, right in merges])
    return {"vocab": dict(zip(tokens, itertools.count())), "merges": merges}


def llama_tokenizer(**settings: object) -> transformers.PreTrainedTokenizerBase:
    """SentencePiece style: a space and <s> in front, digits apart, and bytes for all else."""
    options = bpe(["<unk>", "<s>", "</s>"], byte_level=False) | {"add_bos_token": True}
    return transformers.LlamaTokenizer(**options, **settings)


def qwen_tokenizer(**settings: object) -> transformers.PreTrainedTokenizerBase:
    """Byte-level style, with ChatML's markers: nothing in front, and <|im_end|> as the end."""
    markers = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    options = bpe(markers, byte_level=True) | {"unk_token": None, "eos_token": "<|im_end|>"}
    tokenizer = transformers.Qwen2Tokenizer(**options | settings)
    tokenizer.add_tokens(markers, special_tokens=True)
    return tokenizer


def random_model(
    config: transformers.PreTrainedConfig, dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> Model:
    """The same weights on every call. Made on the device: a CPU takes minutes and 28 GB for 7B."""
    with torch.random.fork_rng(devices=[] if device == "cpu" else None), torch.device(device):
        if device == "cpu":
            torch.default_generator.manual_seed(0)  # a GPU's generator was not forked
        else:
            torch.manual_seed(0)
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)


def save_llava(
    folder: str | Path,
    text: dict,
    vision: dict,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
) -> Path:
    """A random LLaVA-1.5 with its processor.

    `text` and `vision` override the 7B model's Llama and CLIP settings. The vocabulary is the
    tokenizer's unless `text` asks for more.
    """
    tokenizer = llama_tokenizer(
        pad_token="<pad>", padding_side="left", extra_special_tokens={"image_token": "<image>"}
    )
    text = {"vocab_size": len(tokenizer), **LLAMA_7B, **text}
    if text["vocab_size"] < len(tokenizer):
        raise InputError(f"the vocabulary must hold the tokenizer's {len(tokenizer)} tokens")
    vision = VIT_L | vision
    side, patch = vision["image_size"], vision["patch_size"]

    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**text),
        vision_config=transformers.CLIPVisionConfig(**vision),
        image_token_index=tokenizer.image_token_id,
        image_seq_length=(side // patch) ** 2,
        vision_feature_layer=-2,
    )
    model = random_model(config, dtype, device)
    model.generation_config = transformers.GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model.save_pretrained(folder)

    image_processor = transformers.CLIPImageProcessor(
        size={"shortest_edge": side}, crop_size={"height": side, "width": side}
    )
    processor = transformers.LlavaProcessor(
        image_processor,
        tokenizer,
        patch_size=patch,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,  # CLIP's class token, which that strategy drops again
        chat_template=LLAVA_TEMPLATE,
    )
    processor.save_pretrained(folder)
    return Path(folder)


def save_clip(folder: str | Path, vision: dict, text: dict, embed_dim: int) -> Path:
    """A random CLIP that open_clip loads as "local-dir:FOLDER", with its standard tokenizer.

    `vision` is open_clip's `vision_cfg` (image_size, patch_size, layers, width, head_width), and
    `text` its `text_cfg` (layers, width, heads).
    """
    text = {"context_length": 77, "vocab_size": 49408, **text}
    config = {"embed_dim": embed_dim, "quick_gelu": True, "vision_cfg": vision, "text_cfg": text}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = open_clip.CLIP(**config)

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}, indent=2))
    return folder
