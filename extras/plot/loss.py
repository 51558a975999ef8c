"""The method at a glance: Eq. 12 and its gradient, for the hardest and for the easiest pair."""

import argparse
import math

import torch
from matplotlib.figure import Figure
from torch import Tensor

import dadpo
from extras.plot.canvas import BLUE, GREY, RED

CURVES = {1.0: ("beta_hat 1: the hardest pair, and plain DPO", BLUE), 2.0: ("beta_hat 2: the easiest pair", RED)}
CROSSING = math.log(1 + math.sqrt(2))  # solves sigmoid(-m) = 2 sigmoid(-2 m)


def loss_and_pull(margin: Tensor, beta_hat: float) -> tuple[Tensor, Tensor]:
    """At reward margins (B,): the loss (B,), and minus its gradient with respect to the margin (B,)."""
    logp = torch.stack([margin, torch.zeros_like(margin)], dim=1).requires_grad_()
    loss = dadpo.dadpo_loss(logp, torch.zeros_like(logp), torch.full_like(margin, beta_hat), beta=1.0)
    (gradient,) = torch.autograd.grad(loss.sum(), logp)
    return loss.detach(), -gradient[:, 0]


def draw(args: argparse.Namespace) -> Figure:
    figure = Figure(figsize=(8.5, 3.4))
    losses, pulls = figure.subplots(1, 2)
    margin, samples = torch.linspace(-2, 4, 241), torch.tensor([-1.0, 0.0, 1.0, 2.0, 3.0])
    print("beta_hat  margin    loss  -gradient")
    for beta_hat, (label, colour) in CURVES.items():
        for axes, values in zip((losses, pulls), loss_and_pull(margin, beta_hat)):
            axes.plot(margin.numpy(), values.numpy(), color=colour, linewidth=2, label=label)
            axes.set(xlabel="reward margin, chosen − rejected", xlim=(-2, 4))
        for numbers in zip(samples, *loss_and_pull(samples, beta_hat)):
            print("{:8.0f}{:8.0f}{:8.4f}{:11.4f}".format(beta_hat, *numbers))
    losses.set(title="An easy pair's loss flattens sooner", ylabel="loss (Eq. 12)", ylim=(0, None))
    pulls.set(title="so the gradient moves on to hard pairs", ylabel="−d loss / d margin", ylim=(0, None))
    point = CROSSING, loss_and_pull(torch.tensor([CROSSING]), 1.0)[1].item()
    note = f"past {CROSSING:.2f}, the hard\npair pulls more"
    pulls.annotate(note, point, (1.4, 0.85), color=GREY, arrowprops={"arrowstyle": "->", "color": GREY})
    figure.legend(handles=losses.lines, loc="outside lower center", ncols=2)
    return figure
