"""Sentence-BERT's similarity of two answers, through transformers alone."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from score import InputError

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@torch.no_grad()
def embed(model: Any, tokenizer: Any, texts: list[str]) -> Tensor:
    """(texts, D) of length 1: the mean of each text's token states, padding left out."""
    options = {"padding": True, "truncation": True, "max_length": 256, "split_special_tokens": True}
    inputs = tokenizer(texts, return_tensors="pt", **options)
    states = model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]  # (texts, T, D)
    return F.normalize(states.sum(dim=1), dim=-1)  # the sum points where the mean does


def cosines(name: str, pairs: list[tuple[str, str]], batch_size: int = 128) -> list[float]:
    from transformers import AutoModel, AutoTokenizer  # takes seconds

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = AutoModel.from_pretrained(name, dtype="float32", trust_remote_code=False, use_kernels=False).eval()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load --embedder {name}: {error}") from error
    texts = sorted({text for pair in pairs for text in pair}, key=lambda text: (len(text), text))
    vectors: dict[str, Tensor] = {}
    for start in tqdm(range(0, len(texts), batch_size), "embedding", leave=False):
        batch = texts[start : start + batch_size]
        vectors |= zip(batch, embed(model, tokenizer, batch))
    return [float(vectors[a] @ vectors[b]) for a, b in pairs]
