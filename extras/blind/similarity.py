"""Sentence-BERT's similarity of two answers, through transformers alone."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm
lazy from transformers import AutoModel, AutoTokenizer, PreTrainedTokenizerBase

from vlmkit import batches, models

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@torch.no_grad()
def embed(model: nn.Module, tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> Tensor:
    """(texts, D), each of length 1: the mean of a text's token states, padding left out."""
    inputs = tokenizer(
        texts,
        return_tensors="pt",
        padding=True,
        truncation=True,
        max_length=256,
        split_special_tokens=True,
    )
    states = model(**inputs).last_hidden_state  # (texts, T, D)
    total = (states * inputs["attention_mask"][..., None]).sum(dim=1)  # (texts, D)
    return F.normalize(total, dim=-1)  # the sum points where the mean does


def cosines(name: str, pairs: list[tuple[str, str]], batch_size: int = 128) -> list[float]:
    with models.naming_load_errors("--embedder", name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = AutoModel.from_pretrained(
            name, dtype="float32", trust_remote_code=False, use_kernels=False
        ).eval()

    distinct: set[str] = set().union(*pairs)
    texts = sorted(distinct, key=lambda text: (len(text), text))  # neighbours need little padding
    vectors: dict[str, Tensor] = {}
    for batch in tqdm(batches.chunks(texts, batch_size), "embedding", leave=False):
        vectors.update(zip(batch, embed(model, tokenizer, batch)))
    return [float(vectors[first] @ vectors[second]) for first, second in pairs]
