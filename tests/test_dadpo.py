"""The equations against worked values, and against a float64 computation without torch."""

import math
import random
import shutil
import statistics
import subprocess
import sys

import pytest
import torch

import dadpo


def test_worked_example():
    # CLIP: mean 0.01, sd 0.02, right twice. VLM: mean 2, sd 2, right three times.
    gaps = torch.tensor([[0.03, 0.03, -0.01, -0.01], [2 + 8**0.5, 2.0, 2.0, 2 - 8**0.5]])
    ease = [[0.8413, 0.8413, 0.1587, 0.1587], [0.9214, 0.5, 0.5, 0.0786]]  # Phi(1) and Phi(sqrt 2)
    torch.testing.assert_close(dadpo.gaussian_normalize(gaps), torch.tensor(ease), atol=1e-4, rtol=0)
    assert dadpo.scorer_accuracy(gaps).tolist() == [0.5, 0.75]
    assert dadpo.difficulty_weights(gaps).tolist() == pytest.approx([1.8894, 1.6365, 1.3635, 1.1106], abs=1e-4)


def test_the_papers_accuracies_give_its_fusion_weights():
    assert dadpo.voting_weights(torch.tensor([0.7732, 0.6415])).tolist() == pytest.approx([0.547, 0.453], abs=5e-4)


@pytest.mark.parametrize("seed", range(10))
def test_against_plain_python(seed):
    rng = random.Random(seed)
    gaps = [[rng.gauss(0.4, 1) * scale for _ in range(200)] for scale in (0.02, 40, 1e-9)[: 1 + seed % 3]]
    accuracy = [sum(gap > 0 for gap in row) / len(row) for row in gaps]
    normals = [statistics.NormalDist(statistics.fmean(row), statistics.pstdev(row)) for row in gaps]
    beta_hat = [
        1 + sum(a * n.cdf(g) for a, n, g in zip(accuracy, normals, pair)) / sum(accuracy) for pair in zip(*gaps)
    ]
    ours = dadpo.difficulty_weights(torch.tensor(gaps, dtype=torch.float64))
    assert ours.tolist() == pytest.approx(beta_hat, abs=1e-12)
    assert dadpo.difficulty_weights(torch.tensor(gaps)).tolist() == pytest.approx(beta_hat, abs=1e-5)

    logp, ref = ([[rng.uniform(-90, -1), rng.uniform(-90, -1)] for _ in beta_hat] for _ in range(2))
    losses = [math.log1p(math.exp(-b * 0.2 * (p[0] - r[0] - p[1] + r[1]))) for b, p, r in zip(beta_hat, logp, ref)]
    tensors = (torch.tensor(x, dtype=torch.float64) for x in (logp, ref, beta_hat))
    assert dadpo.dadpo_loss(*tensors, 0.2).tolist() == pytest.approx(losses, rel=1e-9)


def test_equal_gaps_give_the_middle_and_a_tie_is_wrong():
    assert dadpo.difficulty_weights(torch.full((2, 7), 0.1)).tolist() == [1.5] * 7
    assert dadpo.difficulty_weights(torch.tensor([[0.3], [-2.0]])).tolist() == [1.5]
    assert dadpo.scorer_accuracy(torch.tensor([[0.0, 1.0]])).item() == 0.5


@pytest.mark.parametrize(
    "gaps, cause",
    [([[-1.0, 0.0]], "swapped"), ([[1.0, math.nan]], "finite"), ([1.0, 2.0], "K scorers"), ([[]], "K scorers")],
)
def test_gaps_without_an_answer_are_refused(gaps, cause):
    with pytest.raises(ValueError, match=cause):
        dadpo.difficulty_weights(torch.tensor(gaps))


def test_beta_hat_scales_beta_and_is_no_loss_weight():
    logp, ref, ones = torch.tensor([[-1.0, -4.0], [-900.0, -2.0]]), torch.zeros(2, 2), torch.ones(2)
    assert torch.equal(dadpo.dadpo_loss(logp, ref, 2 * ones, 0.1), dadpo.dadpo_loss(logp, ref, ones, 0.2))
    assert dadpo.dadpo_loss(logp, ref, ones, 0.2).tolist() == pytest.approx([0.437488, 179.6])
    assert dadpo.dadpo_loss(ref, ref, 2 * ones, 0.2).tolist() == pytest.approx([math.log(2)] * 2)


def test_an_easy_pair_lets_go_at_a_smaller_margin():
    logp = torch.tensor([[3.0, 0.0], [3.0, 0.0]], requires_grad=True)
    dadpo.dadpo_loss(logp, torch.zeros(2, 2), torch.tensor([1.0, 2.0]), beta=1.0).sum().backward()
    assert (-logp.grad[:, 0]).tolist() == pytest.approx([1 / (1 + math.e**3), 2 / (1 + math.e**6)])


def test_quartiles():
    assert dadpo.quartiles(torch.tensor([0.9, -3.0, 0.0, 0.0, 5.0, 0.0, 0.2, 7.0])).tolist() == [2, 0, 0, 1, 3, 1, 2, 3]


def test_the_file_works_alone(tmp_path):
    shutil.copy(dadpo.__file__, tmp_path)
    code = (
        "import sys, torch; before = set(sys.modules); import dadpo;"
        "print(set(sys.modules) - before, dadpo.difficulty_weights(torch.ones(1, 1)).item())"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.strip() == "{'dadpo'} 1.5"


def test_means_by_quartile_and_the_area_under_their_gap():
    quartile = dadpo.quartiles(torch.tensor([0.9, -1.0, 0.1, 0.5, 0.2, -2.0, 3.0, 0.6]))
    assert quartile.tolist() == [3, 0, 1, 2, 1, 0, 3, 2]
    final = torch.tensor([4.0, 1.0, 2.0, 3.0, 0.0, -1.0, 8.0, 2.0])
    means = dadpo.quartile_means(torch.stack([0 * final, final / 2, final]), quartile)
    assert means.tolist() == [[0, 0, 0, 0], [0, 0.5, 1.25, 3], [0, 1, 2.5, 6]]
    # The gap is 0, 3 and 6 after 0, 10 and 14 steps: a triangle of 15 and a trapezium of 18.
    assert dadpo.area_under_gap(means, torch.tensor([0, 10, 14])).item() == 33
