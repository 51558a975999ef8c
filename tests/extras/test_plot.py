"""extras.plot: the numbers that end up in each picture, and what is refused."""

import math
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from helpers import call, read_json, read_rows, write_images, write_json, write_rows
from made_up_runs import write_run
from matplotlib.figure import Figure
from PIL import Image

import dadpo
import train
from extras.plot import __main__ as plot
from extras.plot import accuracy, canvas, sheet, text
from extras.plot.held_out import image_names, read_held_out
from extras.plot.rewards import read_variants
from vlmkit import outputs, training_data
from vlmkit.errors import InputError
from vlmkit.images import load_image

GAPS = [(0.1, -1), (0.0, 2), (0.2, 3), (-0.3, -4), (0.05, 8)]


@pytest.fixture
def draw(tmp_path, monkeypatch):
    """draw(command, ...) -> its figure. Rendering is slow, so it happens only for an `out`."""
    figures, save = [], canvas.save

    def keep(figure, out):
        figures.append(figure)
        if out.name != "unsaved.png":
            save(figure, out)

    def run(*args, out="unsaved.png", **flags):
        call(plot.main, *args, out=tmp_path / out, **flags)
        return figures[-1]

    monkeypatch.setattr(canvas, "save", keep)
    return run


@pytest.fixture
def data(tmp_path):
    """data(column=values) -> a scored file of five pairs, with those columns added or replaced."""
    write_images(tmp_path)

    def write(**columns):
        rows = [
            {
                "image": f"{i}.png",
                "prompt": "What?",
                "chosen": f"good {i}",
                "rejected": "bad",
                "clip_gap": clip,
            }
            | {"mllm_gap": vlm, "chosen_tokens": 10 - i, "rejected_tokens": 7}
            | {key: values[i] for key, values in columns.items()}
            for i, (clip, vlm) in enumerate(GAPS)
        ]
        return write_rows(
            tmp_path / "scored.jsonl",
            [{k: v for k, v in row.items() if v is not ...} for row in rows],
        )

    return write


def panel(figure, label):
    (axes,) = [axes for axes in figure.axes if axes.get_label() == label]
    return axes


def test_loss_and_gradient_follow_the_formula(draw):
    losses, pulls = draw("loss").axes
    for beta_hat, loss, pull in zip([1, 2], losses.lines, pulls.lines, strict=True):
        margin = loss.get_xdata()
        assert loss.get_ydata() == pytest.approx(np.log1p(np.exp(-beta_hat * margin)), abs=1e-5)
        assert pull.get_ydata() == pytest.approx(
            beta_hat / (1 + np.exp(beta_hat * margin)), abs=1e-5
        )
    x, y = pulls.texts[0].xy
    assert [np.interp(x, *line.get_data()) for line in pulls.lines] == pytest.approx(
        [y, y], abs=1e-3
    )


def test_rewards_are_log_ratios_with_a_band_over_seeds(draw, tmp_path, capsys):
    seeds = write_run(tmp_path / "a"), write_run(tmp_path / "b", gain=3, seed=1, workers=4)
    figure = draw(
        "rewards",
        *seeds,
        write_run(tmp_path / "c", gain=2, beta=0.3, plain_dpo=True),
        out="rewards.png",
    )
    for factor, proxy in enumerate(["clip", "vlm", "fused"], start=1):
        for variant in "DA-DPO, beta 0.2", "DPO, beta 0.3":
            plotted = np.array(
                [line.get_ydata() for line in panel(figure, f"{proxy} {variant}").lines]
            )
            assert plotted == pytest.approx(2 * factor * np.outer(range(4), [0, 2, 10]))
        for line in panel(figure, f"area {proxy}").lines:  # the integral of 6 t is 3 t^2
            assert line.get_xydata() == pytest.approx(
                np.array([[0, 0], [2, 12 * factor], [10, 300 * factor]])
            )
    (band,) = panel(figure, "area clip").collections  # one seed has none
    ends = sorted({y for x, y in band.get_paths()[0].vertices if x == 10})
    assert ends == pytest.approx([300 - 150 * math.sqrt(2), 300 + 150 * math.sqrt(2)])
    assert "300 +- 212" in capsys.readouterr().out


def test_the_axis_names_the_reward(draw, tmp_path):
    axes = panel(
        draw("rewards", write_run(tmp_path / "a"), reward="chosen"), "clip DA-DPO, beta 0.2"
    )
    assert "chosen reward / beta" in axes.get_ylabel() and axes.lines[
        3
    ].get_ydata() == pytest.approx([0, -3, -15])


def test_rewards_of_a_real_run(draw, scored, tmp_path):
    run = tmp_path / "run"
    call(
        train.main,
        data=scored,
        out=run,
        batch_size=2,
        epochs=2,
        lr=1e-3,
        hold_out=0.6,
        eval_every=1,
        lora_rank=2,
    )
    pairs = read_held_out(run)[-1]["pairs"]
    chosen, rejected = (np.array(pairs["logp"]) - pairs["ref_logp"]).T
    expected = [(chosen - rejected)[np.array(pairs["fused"]) == q].mean() for q in range(4)]
    lines = panel(draw("rewards", run), "fused DA-DPO, beta 0.2").lines
    assert np.abs(expected).max() > 1e-2
    assert [line.get_ydata()[-1] for line in lines] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "one, other, labels",
    [
        ({"anchor": 0.5}, {"anchor": 1.0}, ["anchor 0.5", "anchor 1"]),
        ({}, {"lr": 2e-5}, ["lr 1e-05", "lr 2e-05"]),
        (
            {"data": "x/a.jsonl", "data_hash": "1"},
            {"data": "x/b", "data_hash": "2"},
            ["data a.jsonl", "data b"],
        ),
        (
            {"data": "x/a", "data_hash": "1"},
            {"data": "y/a", "data_hash": "2"},
            ["data_hash 1", "data_hash 2"],
        ),
        (
            {"model": "x/7b", "weights": "1"},
            {"model": "x/13b", "weights": "2"},
            ["model 7b", "model 13b"],
        ),
    ],
)
def test_labels_tell_variants_apart(tmp_path, one, other, labels):
    variants, _ = read_variants(
        [write_run(tmp_path / "a", **one), write_run(tmp_path / "b", **other)]
    )
    assert [label for label, _ in variants] == [f"DA-DPO, beta 0.2, {label}" for label in labels]


def test_runs_that_do_not_compare_are_refused(tmp_path):
    run = write_run(tmp_path / "a")
    moved = write_run(tmp_path / "moved", seed=1, images=[f"/b/c/{i}.png" for i in range(4)])
    assert [len(runs) for _, runs in read_variants([run, moved])[0]] == [2]
    rescored = write_run(tmp_path / "rescored", beta=0.1, steps=[2]) / "held-out-2.json"
    rescored.write_text(rescored.read_text().replace('"vlm": [0, 1, 2, 3]', '"vlm": [1, 0, 2, 3]'))
    for other, message in [
        (
            write_run(tmp_path / "b", beta=0.1, images=[f"/a/{i}.png" for i in range(1, 5)]),
            "b held out other pairs",
        ),
        (rescored.parent, "'vlm' quartiles differ"),
        (write_run(tmp_path / "c", seed=1, steps=[2]), "only one has held-out-10.json"),
        (run, "the same run, with seed 0"),
        (tmp_path, "train with --hold-out"),
        (tmp_path / "typo", "no run folder"),
    ]:
        with pytest.raises(InputError, match=message):
            read_variants([run, other])


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("]}}", "", "expected a JSON object"),
        ('"step": 10', '"step": 2', "'step' is 2"),
        ('"beta": 0.2', '"beta": 0', "'beta' must be"),
        ('"margin": [0.0', '"margin": [NaN', "'margin' under 'clip' must be four finite"),
        ("reward_chosen", "other", "no list 'reward_chosen'"),
    ],
)
def test_a_damaged_entry_names_itself(tmp_path, old, new, message):
    path = write_run(tmp_path / "a") / "held-out-10.json"
    assert [entry["step"] for entry in read_held_out(path.parent)] == [2, 10]
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"held-out-10.json: {message}"):
        read_held_out(path.parent)


def test_accuracy_by_column(draw, data):
    (axes,) = draw("accuracy", data=data(kind=[10, 10, 9, 9, 9]), by="kind").axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [
        "9  (3)",
        "10  (2)",
        "overall  (5)",
    ]
    clip, vlm = ([bar.get_width() for bar in bars] for bars in axes.containers)
    assert clip == pytest.approx([2 / 3, 1 / 2, 3 / 5]) and vlm == pytest.approx(
        [2 / 3, 1 / 2, 3 / 5]
    )
    (axes,) = draw(
        "accuracy", data=data(image=["a/0", "b/1", "c/2", "c/3", "c/4"]), by="image"
    ).axes
    assert [[bar.get_width() for bar in bars[:2]] for bars in axes.containers] == [
        [1, 0],
        [0, 1],
    ]  # a tie is wrong
    assert accuracy.wilson(torch.tensor(1.0), torch.tensor(10.0)) == pytest.approx(
        (0.7225, 1), abs=1e-4
    )


def test_too_many_values_lose_no_row():
    assert accuracy.group(list("abbcddd"), 3) == [
        ("d", [4, 5, 6]),
        ("b", [1, 2]),
        ("2 other values", [0, 3]),
    ]
    assert accuracy.group([5, 1, 1, 1, 7, 6], 2) == [("1", [1, 2, 3]), ("5 to 7", [0, 4, 5])]


def test_scorers_against_each_other(draw, data, capsys):
    raw, normalized = draw("scorers", data=data()).axes
    gaps = np.array(GAPS)
    ease = (1 + np.vectorize(math.erf)((gaps - gaps.mean(0)) / gaps.std(0) / math.sqrt(2))) / 2
    assert np.allclose(raw.collections[0].get_offsets(), gaps)
    assert np.allclose(normalized.collections[0].get_offsets(), ease)
    assert f"Pearson {np.corrcoef(gaps.T)[0, 1]:.3f}, Spearman 0.500" in raw.get_title()
    assert (
        "both 40.0%, only CLIP 20.0%, only the VLM 20.0%, neither 20.0%" in capsys.readouterr().out
    )
    assert "constant" in draw("scorers", data=data(clip_gap=[0.1] * 5)).axes[0].get_title()


def test_a_large_cloud_counts_every_pair():
    axes = Figure().subplots()
    canvas.cloud(axes, *torch.randn(2, 5000, generator=torch.Generator().manual_seed(0)))
    assert axes.collections[0].get_array().sum() == 5000


@pytest.mark.parametrize("own", [{}, {"beta_hat": [0, 1, 3.5, 2, 1], "clip_gap": [...] * 5}])
def test_beta_hat_is_the_one_that_training_uses(draw, data, own):
    trained = training_data.read(data(**own), None, uses_scores=True)
    beta_hat = trained.beta_hat_column() if own else dadpo.difficulty_weights(trained.gaps())
    counts, lengths = draw("beta-hat", data=data(**own)).axes
    assert np.allclose(
        lengths.collections[0].get_offsets(),
        [[3 - i, value] for i, value in enumerate(beta_hat.tolist())],
    )
    assert sum(bar.get_height() for bar in counts.patches) == 5


def test_length_is_in_characters_without_token_counts(draw, data):
    _, lengths = draw("beta-hat", data=data(chosen_tokens=[...] * 5)).axes
    assert (
        "characters" in lengths.get_xlabel()
        and lengths.collections[0].get_offsets()[:, 0].tolist() == [3] * 5
    )


def test_the_sheet_shows_both_ends_with_their_photos(draw, data, tmp_path):
    for pairs, expected in (2, [3, 0, 1, 4]), (9, [3, 0, 2, 1, 4]):
        axes = draw("sheet", data=data(beta_hat=[1.2, 1.9, 1.5, 1.1, 1.7]), pairs=pairs).axes
        for i, picture, words in zip(expected, axes[::2], axes[1::2], strict=True):
            assert np.array_equal(
                picture.images[0].get_array(), load_image(tmp_path / f"{i}.png")[0]
            )
            heading, *texts = (text.get_text() for text in words.texts)
            assert heading.startswith(f"line {i + 1} ") and texts[1::2] == [
                "What?",
                f"good {i}",
                "bad",
            ]


def test_the_sheet_shows_where_the_scorers_disagree(draw, data):
    gaps = {"clip_gap": [0.1, -0.1, 0.0, 0.1, -0.1], "mllm_gap": [9.0, -9.0, 0.0, -5.0, 5.0]}
    axes = draw("sheet", data=data(**gaps), pairs=1, disagreeing=True).axes
    for_vlm, for_clip = (words.texts[0].get_text() for words in axes[1::2])
    assert for_vlm.startswith("line 5 ") and for_clip.startswith("line 4 ")


def test_the_sheet_shows_where_long_responses_differ(draw, data):
    start = "The same words. " * 40
    words = draw(
        "sheet", data=data(chosen=[start + "A dog."] * 5, rejected=[start + "A cat."] * 5), pairs=1
    ).axes[1]
    assert [text.get_text()[-6:] for text in words.texts[4::2]] == ["A dog.", "A cat."]


def test_text_stays_text(draw, data, tmp_path, capsys, recwarn):
    kinds = [r"$5 \or$ <6>", "_hidden", "你好\U0010fffd", "a\0\ud83d", "x" * 5000 + "end"]
    draw("accuracy", data=data(kind=kinds), by="kind", out="kinds.svg")
    shown = {node.text for node in ElementTree.parse(tmp_path / "kinds.svg").findall(".//{*}text")}
    assert {
        f"{name}  (1)" for name in [*kinds[:3], r"a\x00\ud83d", "x" * 20 + "…" + "x" * 16 + "end"]
    } <= shown
    assert text.wrap("你好" * 50, 6, 2) == "你好你\n好你好…" and not recwarn


def test_characters_without_a_font_are_reported(draw, data, monkeypatch, capsys):
    monkeypatch.setattr(
        text.fontManager, "ttflist", [f for f in text.fontManager.ttflist if "DejaVu" in f.name]
    )
    draw("accuracy", data=data(kind=["你好"] * 5), by="kind", out="kinds.png")
    assert "no installed font has 2 character(s)" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command, columns, message",
    [
        ("scorers", {"mllm_gap": [1, math.nan, 1, 1, 1]}, "line 2: not scored: 'mllm_gap'"),
        ("accuracy --by kind", {"kind": [1, 1, ..., 1, 1]}, "line 3: no column 'kind'"),
        ("accuracy --by kind", {}, "no column 'kind' among image, prompt"),
        ("beta-hat", {"beta_hat": [..., 1, 1, 1, 1]}, "line 2: 'beta_hat' must be"),
        ("beta-hat", {"beta_hat": [1, 1, ..., 1, 1]}, "line 3: 'beta_hat' must be"),
        ("beta-hat", {"clip_gap": [-1] * 5, "mllm_gap": [-1] * 5}, "swapped"),
        ("sheet", {"image": ["gone.png"] * 5}, r"line \d: missing image"),
        ("sheet", {"image": ["scored.jsonl"] * 5}, r"line \d: cannot read image"),
    ],
)
def test_bad_rows_are_named(draw, data, command, columns, message):
    with pytest.raises(InputError, match=message):
        draw(*command.split(), data=data(**columns))


@pytest.mark.parametrize(
    "suffix, start", [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("SVG", b"<?xml")]
)
def test_our_own_picture_can_be_drawn_again(draw, tmp_path, suffix, start):
    draw("loss", out=f"loss.{suffix}")
    first = (tmp_path / f"loss.{suffix}").read_bytes()
    draw("loss", out=f"loss.{suffix}")
    assert first.startswith(start) and (tmp_path / f"loss.{suffix}").read_bytes() == first


def test_out_destroys_nothing(draw, data, tmp_path):
    path = data()
    for out, message in (
        ("scored.jsonl", "not one that is read"),
        ("0.png", "--overwrite"),
        ("a.jpg", "must end"),
    ):
        with pytest.raises(InputError, match=message):
            draw("scorers", data=path, out=out)
    assert len(read_rows(path)) == 5 and Image.open(tmp_path / "0.png").size == (64, 48)


def test_a_missing_matplotlib_is_named(draw, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(InputError, match="pip install matplotlib"):
        draw("loss")


@pytest.mark.parametrize("suffix", ["png", "pdf", "svg"])
def test_an_edited_picture_is_no_longer_ours(draw, tmp_path, suffix):
    path = tmp_path / f"loss.{suffix}"
    draw("loss", out=path.name)
    drawn = path.read_bytes()
    path.write_bytes(drawn[:200] + b" " + drawn[200:])
    with pytest.raises(InputError, match="--overwrite"):
        draw("loss", out=path.name)
    draw("loss", out=path.name, overwrite=True)
    assert path.read_bytes() == drawn


def test_a_second_job_on_one_out_is_refused(draw, tmp_path):
    with (
        outputs.begin_file(tmp_path / "a.png", [], overwrite=False),
        pytest.raises(InputError, match="another job"),
    ):
        draw("loss", out="a.png")


def test_the_sheet_shows_no_other_photo_or_text_than_was_scored(draw, scored, data, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "2.png")
    with pytest.raises(InputError, match="2.png is not the photo that was scored"):
        draw("sheet", data=scored, images=tmp_path)
    edited = [row | {"beta_hat": 1, "chosen": "Another."} for row in read_rows(scored)]
    with pytest.raises(InputError, match="its text has changed"):
        draw("sheet", data=write_rows(tmp_path / "edited.jsonl", edited))


# ---- curves ----


def as_released(run):
    """As 0.2.1 wrote it: no log-probs in the log, and none of the later settings."""
    settings = read_json(run / "settings.json") | {"format": 1}
    del settings["written_by"], settings["anchor"]
    write_json(run / "settings.json", settings)
    log = read_rows(run / "log.jsonl")
    for entry in log:
        del entry["logp_chosen"], entry["logp_rejected"]
    write_rows(run / "log.jsonl", log)
    return run


def legend(figure):
    return [words.get_text() for words in figure.axes[-1].get_legend().get_texts()]


def test_curves_of_a_real_run_are_its_log_and_its_held_out_files(draw, models, pairs, tmp_path):
    run = tmp_path / "run"
    flags = {"batch_size": 2, "epochs": 2, "lr": 1e-3, "hold_out": 0.4, "eval_every": 2}
    call(
        train.main,
        data=pairs,
        model=models("llava15"),
        plain_dpo=True,
        out=run,
        lora_rank=2,
        **flags,
    )
    figure = draw("curves", run, out="curves.png")
    log, held_out = read_rows(run / "log.jsonl"), read_held_out(run)
    for key in "loss", "accuracy", "logp_chosen", "logp_rejected":
        axes = panel(figure, key)
        assert np.allclose(axes.lines[0].get_xydata(), [[e["step"], e[key]] for e in log])
        assert np.allclose(
            axes.collections[0].get_offsets(), [[e["step"], e[key]] for e in held_out], atol=1e-4
        )
    with pytest.raises(InputError, match="no quartiles"):  # its pairs were never scored
        draw("rewards", run)


def test_curves_have_a_line_a_seed_and_margins_in_log_ratios(draw, tmp_path):
    old = as_released(write_run(tmp_path / "a"))
    running = write_run(tmp_path / "b", gain=3, seed=1, log_steps=4, steps=[2])
    with open(running / "log.jsonl", "a") as log:
        log.write('{"step": 5, "lo')
    figure = draw(
        "curves", old, running, write_run(tmp_path / "c", beta=0.1, plain_dpo=True, steps=[])
    )
    assert legend(figure) == ["DA-DPO, beta 0.2 (2 seeds)", "DPO, beta 0.1"]
    margins = panel(figure, "margin")
    assert [line.get_ydata()[-1] for line in margins.lines] == pytest.approx([10, 12, 10])
    assert [dots.get_offsets()[-1, 1] for dots in margins.collections] == pytest.approx([15, 9])
    chosen = panel(figure, "logp_chosen")
    assert (len(chosen.lines), len(chosen.collections)) == (2, 2)


def test_a_long_run_is_drawn_as_means_and_what_is_not_logged_says_so(draw, tmp_path):
    figure = draw("curves", as_released(write_run(tmp_path / "a", log_steps=500, steps=[])))
    assert np.allclose(panel(figure, "margin").lines[0].get_xydata().T, np.arange(5.5, 500, 10))
    assert [words.get_text() for words in panel(figure, "logp_chosen").texts] == ["not in the log"]


@pytest.mark.parametrize(
    "log, message",
    [
        ("", "no step yet"),
        ("{\n", "expected JSON Lines"),
        ('{"step": 1, "loss": null}\n', "line 1: 'loss'"),
    ],
)
def test_a_log_without_curves_names_itself(draw, tmp_path, log, message):
    (write_run(tmp_path / "a") / "log.jsonl").write_text(log)
    with pytest.raises(InputError, match=f"log.jsonl.*{message}"):
        draw("curves", tmp_path / "a")


@pytest.mark.parametrize(
    "images, names",
    [
        (["/a/b/1.png"], ["1.png"]),
        (["/a/b1/1.png", "/a/b2/1.png"], ["b1/1.png", "b2/1.png"]),
        (["./a/1.png", "./a/12.png"], ["1.png", "12.png"]),
        (["/a/1.png", "b/2.png"], ["a/1.png", "b/2.png"]),
    ],
)
def test_held_out_images_are_known_without_their_common_folder(images, names):
    assert image_names({"pairs": {"image": images}}) == names


def test_long_responses_are_shown_from_just_before_their_first_difference():
    start, end = "x" * 1000, "y" * 1000
    shown = sheet.from_first_difference(f"{start}dog{end}", f"{start}cat{end}")
    assert shown == (f"…{start[:40]}dog{end}", f"…{start[:40]}cat{end}")
