"""What many tests share: small data, ways to call the scripts, and the plain twin of the shared row."""

import json
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

import score
import train

ROOT = Path(__file__).parents[1]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZES = [(64, 48), (40, 120), (150, 130), (200, 45), (50, 50)]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is this?"},
    {"role": "assistant", "content": "A bus."},
    {"role": "user", "content": "Is it red?"},
]
TEXTS = [  # ragged, with responses that agree at first, start oddly, or are a prefix of one another
    ("Describe this image.", "There is a dog on the table.", "There is a cat on the table next to a red bus."),
    ("Is there a dog in the image?", "Yes", "No"),
    ("How much?", "$5 or so", "3 dollars"),
    ("Describe this image.", "A dog", "A dog and a cat"),
    ("What is written here, in the image, on the sign?", "你好", "\nnothing at all"),
    (HISTORY, "Yes, it is red.", "No."),
    ("Describe this image.", "There is a dog on the table.", "A man with a hat."),
]


def write_images(folder):
    rng = np.random.default_rng(0)
    for i, size in enumerate(SIZES):
        Image.fromarray(rng.integers(0, 256, (6, 6, 3), dtype=np.uint8)).resize(size).save(folder / f"{i}.png")


def write_pairs(folder):
    """Seven pairs on five images: the first and the last share an image, a prompt and a response."""
    write_images(folder)
    images = [0, 1, 2, 3, 4, 1, 0]
    rows = [
        {"id": i, "image": f"{image}.png", "prompt": prompt, "chosen": chosen, "rejected": rejected}
        for i, (image, (prompt, chosen, rejected)) in enumerate(zip(images, TEXTS))
    ]
    return write_rows(folder / "pairs.jsonl", rows)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def call(main, *args, **flags):
    """call(train.main, batch_size=4, plain_dpo=True) runs `train.py --batch-size 4 --plain-dpo` in this process."""
    return main(command_line(*args, **flags))


def command_line(*args, **flags):
    words = [str(arg) for arg in args]
    for name, value in flags.items():
        words += [f"--{name.replace('_', '-')}"] + ([] if value is True else [str(value)])
    return words


def launch(*args, ranks=0, check=True, **flags):
    """Run a script (or "-m", a module) as users do: with python, or with torchrun if `ranks` is given."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
    command = [sys.executable, *torchrun, *command_line(*args, **flags)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    assert "deprecat" not in result.stderr.lower(), result.stderr
    return result


def load(model, dtype="float32", max_tiles=None, max_length=None):
    args = Namespace(model=model, dtype=dtype, max_tiles=max_tiles, max_length=max_length)
    return score.load_model(args, torch.device("cpu"))


def read_pairs(path):
    return [score.read_pair(where, row, str(path.parent)) for where, row in score.read_records(path)]


def shared_logprobs(model, encoder, pairs):
    turns = [turn for both in score.encode_items(encoder, pairs)[0] for turn in both]
    return score.response_logprobs(model, score.collate(turns, encoder.max_shared)).view(-1, 2)


def plain_inputs(processor, image, prompt):
    """What transformers itself makes of an image and a prompt."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = [{"role": m["role"], "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    first = next(message for message in messages if message["role"] == "user")
    first["content"].insert(0, {"type": "image", "image": Image.open(image).convert("RGB")})
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(messages, **options))


def plain_logprobs(model, encoder, pairs):
    """One response at a time through the processor and the model's own forward: no mask or position of ours."""
    sums = []
    for pair in pairs:
        prompt = plain_inputs(encoder.processor, pair.image, pair.prompt)
        for text in pair.chosen, pair.rejected:
            ids = torch.tensor([score.encode_response(encoder, text)])
            tails = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            tails |= {name: torch.zeros_like(ids) for name in prompt if name.endswith("token_type_ids")}
            inputs = prompt | {name: torch.cat([prompt[name], tail], dim=1) for name, tail in tails.items()}
            logits = model(**inputs, use_cache=False).logits[0, -ids.shape[1] - 1 : -1]
            sums.append(logits.double().log_softmax(-1).gather(1, ids.T).sum())
    return torch.stack(sums).view(-1, 2)


def add_random_adapter(model, std=0.05):
    """LoRA with a B that is not zero, so that A has a gradient and the policy differs from the reference."""
    torch.manual_seed(0)
    config = train.inject_lora(model, rank=4, alpha=8)
    for name, weight in train.adapter_weights(model).items():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=std)
    return config


def adapter(run):
    return load_file(Path(run) / train.ADAPTER)


def relative_error(ours, theirs):
    """Over all the tensors of two dicts."""
    assert ours.keys() == theirs.keys()
    a, b = (torch.cat([tensors[name].flatten().double() for name in sorted(tensors)]) for tensors in (ours, theirs))
    return ((a - b).norm() / b.norm()).item()
