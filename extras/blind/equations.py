"""Eqs. 1-6. Shapes: N people who answered a question, K distinct answers among them."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor


def human_distribution(answers: Sequence[str], confidences: Sequence[float]) -> dict[str, float]:
    """Eqs. 1-2: canonical answers (N,) and confidences (N,) in [0, 1] -> H, with the representative answer first.

    Section 2.2 picks that answer by confidence and frequency, and gives no rule. Ours is the largest s_k, which grows
    with both; a tie goes to the answer that more people gave, and then to the alphabet.
    """
    count = Counter(answers)
    s = {k: math.fsum(c for a, c in zip(answers, confidences, strict=True) if a == k) for k in count}  # Eq. 1
    if not (total := math.fsum(s.values())) > 0:
        raise ValueError("no answer has any confidence, so there is no distribution")
    order = sorted(s, key=lambda k: (-round(s[k], 9), -count[k], k))  # rounded, or 0.2 + 0.4 would beat 0.6
    return {k: s[k] / total for k in order}  # Eq. 2


def sft_loss(logp: Tensor) -> Tensor:
    """Eq. 3: the answers' summed token log-probs (K,), the representative one first -> its loss ()."""
    return -logp[0]


def js_loss(logp: Tensor, human: Tensor) -> Tensor:
    """Eqs. 4-6: the answers' summed token log-probs (K,) and H (K,) -> the divergence () in [0, ln 2].

    Eq. 4 normalises over the K answers alone. So at K = 1 there is nothing to learn, and at no K does the loss
    mind how much probability the model gives to answers that nobody gave.
    """
    h, log_m = human.double(), logp.double().log_softmax(-1)  # (K,) each; Eq. 4
    log_u = torch.logaddexp(h.log(), log_m) - math.log(2)  # (K,) the mixture; in logs, so finite where H or M is 0
    human_kl = (torch.xlogy(h, h) - h * log_u).sum(-1)  # Eq. 6, with 0 log 0 = 0
    model_kl = (log_m.exp() * (log_m - log_u)).sum(-1)  # Eq. 6
    return ((human_kl + model_kl) / 2).clamp(0, math.log(2))  # Eq. 5; only rounding can leave these bounds
