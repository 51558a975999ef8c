"""The paper's ablations, without scoring again: rewrite a scored file, keeping some rows or setting their `beta_hat`.

    python -m extras.ablate fusion 0.2 --data scored.jsonl --out fusion-20.jsonl
    torchrun train.py --data fusion-20.jsonl

No other key changes, so train.py still finds its stored reference. Rows keep their order.
"""

import argparse
import json
import math
import random
from pathlib import Path

import torch
from torch import Tensor

import dadpo
import score
import train
from extras.convert import check_out
from score import InputError

GAPS = {"clip": "clip_gap", "vlm": "mllm_gap"}
Records = list[tuple[str, dict]]


def rank_normalize(gaps: Tensor) -> Tensor:
    """Appendix F: gaps (K, N) -> ease (K, N), their ranks spread evenly over [0, 1]. Ties share their mean rank."""
    gaps, ordered = gaps.contiguous(), gaps.sort(dim=-1).values.contiguous()
    rank = (torch.searchsorted(ordered, gaps) + torch.searchsorted(ordered, gaps, right=True) - 1).to(gaps.dtype) / 2
    return rank / (gaps.shape[-1] - 1) if gaps.shape[-1] > 1 else torch.full_like(gaps, 0.5)


def columns(records: Records, *keys: str) -> Tensor:
    """(len(keys), N), from rows that were all scored alike: once it sees a `beta_hat`, train.py no longer checks."""
    first, faults = score.scoring_of(records[0][1]), []
    for where, row in records:
        scoring = score.scoring_of(row)
        if bad := [key for key in keys if type(row.get(key)) not in (int, float) or not math.isfinite(row[key])]:
            faults.append(f"{where}: not scored: '{bad[0]}' is missing or no number; run score.py first")
        elif odd := [k for k in train.SCORERS if scoring.get(k) != first.get(k)]:
            faults.append(f"{where}: scored with another {odd[0]} than {records[0][0]}, so the gaps do not compare")
    score.refuse_rows(faults)
    return torch.tensor([[row[key] for _, row in records] for key in keys], dtype=torch.float64)


def reweigh(records: Records, args: argparse.Namespace) -> Tensor:
    """beta_hat (N,) with one part of Eqs. 6-11 exchanged."""
    if args.ablation == "only":  # Eq. 11 with K = 1
        return 1 + dadpo.gaussian_normalize(columns(records, GAPS[args.scorer]))[0]
    gaps = columns(records, *GAPS.values())  # (2, N)
    if args.ablation == "fusion":
        return dadpo.fuse(dadpo.gaussian_normalize(gaps), gaps.new_tensor([args.clip_weight, 1 - args.clip_weight]))
    if args.ablation == "rank":
        return dadpo.fuse(rank_normalize(gaps), dadpo.voting_weights(dadpo.scorer_accuracy(gaps)))
    # Appendix F changes Eqs. 7-8 themselves, so the VLM's accuracy, and with it its vote, follows the new gap too.
    mean_logp = columns(records, "logp_chosen", "logp_rejected") / columns(records, "chosen_tokens", "rejected_tokens")
    return dadpo.difficulty_weights(torch.stack([gaps[0], mean_logp[0] - mean_logp[1]]))


def select(records: Records, args: argparse.Namespace) -> list[int]:
    """The rows to keep, in any order."""
    if args.ablation == "sample":
        if args.pairs > len(records):
            raise InputError(f"{args.data} has only {len(records)} pairs, not {args.pairs}")
        return random.Random(args.seed).sample(range(len(records)), args.pairs)
    if args.ablation == "quartile":
        return (dadpo.quartiles(columns(records, GAPS[args.scorer])[0]) == args.quartile).nonzero()[:, 0].tolist()
    hardest_first = dadpo.difficulty_weights(columns(records, *GAPS.values())).argsort(stable=True)
    return hardest_first[: len(records) - round(args.fraction * len(records))].tolist()


def ablate(records: Records, args: argparse.Namespace) -> list[dict]:
    if args.ablation in ("only", "fusion", "rank", "length"):
        return [row | {"beta_hat": value} for (_, row), value in zip(records, reweigh(records, args).tolist())]
    plain_dpo = {} if args.ablation == "sample" else {"beta_hat": 1.0}  # Tables 5 and 6 filter instead of weighing
    return [records[i][1] | plain_dpo for i in sorted(select(records, args))]


def fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be from 0 to 1")
    return float(text)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m extras.ablate", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    ablations = parser.add_subparsers(dest="ablation", required=True)

    def add(name: str, meaning: str) -> argparse.ArgumentParser:
        one = ablations.add_parser(name, help=meaning, description=meaning)
        one.add_argument("--data", type=Path, default="scored.jsonl", help="default: %(default)s")
        one.add_argument("--out", type=Path, required=True, help="the file to write")
        one.add_argument("--overwrite", action="store_true", help="replace what another run left at --out")
        return one

    add("only", "Table 2: beta_hat from one scorer").add_argument("scorer", choices=GAPS)
    fusion = add("fusion", "Table 7: fixed fusion weights")
    fusion.add_argument("clip_weight", type=fraction, help="from 0 to 1; the VLM gets the rest")
    add("rank", "Table 11: ranks in place of the Gaussian")
    add("length", "Table 11: the VLM's log-probs divided by the response's tokens")
    drop = add("drop-easiest", "Table 5: plain DPO without the pairs of the largest beta_hat")
    drop.add_argument("fraction", type=fraction, help="from 0 to 1")
    quartile = add("quartile", "Table 6: plain DPO on a quarter of the pairs")
    quartile.add_argument("scorer", choices=GAPS)
    quartile.add_argument("quartile", type=int, choices=range(4), help="0 has the smallest gaps, the hardest pairs")
    sample = add("sample", "Tables 3 and 12: a random subset, of a scored file or a pair file")
    sample.add_argument("pairs", type=score.positive, help="how many to keep")
    sample.add_argument("--seed", type=int, default=42, help="default: %(default)s")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    check_out(args.out, [args.data], args.overwrite)
    if not (records := list(score.read_records(args.data))):
        raise InputError(f"{args.data}: no pairs")
    try:
        rows = ablate(records, args)
    except ValueError as error:  # dadpo.py's refusals
        raise InputError(f"{args.data}: {error}") from error
    if not rows:
        raise InputError(f"this keeps none of the {len(records)} pair(s) in {args.data}")
    score.write_whole(args.out, (json.dumps(row) + "\n" for row in rows))
    print(f"wrote {len(rows)} of {len(records)} pairs to {args.out}")
    if args.ablation != "sample":
        beta_hat = torch.tensor([row["beta_hat"] for row in rows])
        print(f"beta_hat: mean {beta_hat.mean():.3f}, from {beta_hat.min():.3f} to {beta_hat.max():.3f}")


if __name__ == "__main__":
    score.run(main)
