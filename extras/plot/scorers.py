"""Figure 5: the two scorers against each other."""

import argparse

from matplotlib.figure import Figure

import dadpo
from extras.ablate import GAPS, columns
from extras.plot.canvas import GREY, RED, cloud
from extras.plot.scored import correlation, read_rows


def draw(args: argparse.Namespace) -> Figure:
    gaps = columns(read_rows(args.data), *GAPS.values())  # (2, N)
    ease, (clip, vlm) = dadpo.gaussian_normalize(gaps), gaps > 0
    cases = {"both": clip & vlm, "only CLIP": clip & ~vlm, "only the VLM": ~clip & vlm, "neither": ~clip & ~vlm}
    right = "right: " + ", ".join(f"{name} {case.double().mean():.1%}" for name, case in cases.items())
    before, after = correlation(*gaps), correlation(*ease)
    print(f"{len(clip)} pairs; {right}\ngaps        {before}\nnormalized  {after}")

    figure = Figure(figsize=(11, 5.2))
    figure.suptitle(f"{len(clip):,} pairs; {right}")
    raw, normalized = figure.subplots(1, 2)
    cloud(raw, gaps[0], gaps[1])
    raw.axhline(0, color=GREY, linewidth=1)
    raw.axvline(0, color=GREY, linewidth=1)
    raw.set(title=f"Gaps\n{before}", xlabel="CLIP gap (cosine, Eq. 5)", ylabel="VLM gap (nats, Eq. 9)")
    raw.locator_params(axis="x", nbins=6)
    cloud(normalized, ease[0], ease[1])
    normalized.plot([0, 1], [0, 1], color=RED, linewidth=1.5)
    normalized.set(title=f"Normalized; on the line the scorers agree\n{after}", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    normalized.set(xlabel="CLIP, from hard to easy (Eq. 6)", ylabel="VLM, from hard to easy (Eq. 10)")
    return figure
