"""Blind answering, alignment and the report, on tiny models."""

import base64
import json
import shutil
from functools import partial

import pytest
import tiny
import torch
import transformers as hf
from blind_data import (  # noqa: F401
    RATERS,
    embedder_fixture,
    fair_judge,
    llm_fixture,
    study_fixture,
    write_benchmarks,
    write_run,
    write_settings,
    write_study,
)
from downloads import judge_server, write_pope
from helpers import (
    ROOT,
    adapter,
    call,
    load,
    load_vlm,
    plain_answer,
    plain_logprobs,
    read_json,
    read_rows,
    write_json,
    write_rows,
)
from manual import documented_commands
from PIL import Image
from pytest import approx

import train
from extras import merge
from extras.blind import (
    align,
    black,
    equations,
    lineage,
    losses,
    people,
    questions,
    similarity,
    targets,
)
from extras.blind.__main__ import main
from vlmkit import adapters, checkpoints, cli, features, outputs, tokens
from vlmkit.answering import Query
from vlmkit.errors import InputError
from vlmkit.pairs import Pair


@pytest.fixture
def tower_calls():
    """An entry for each pass of a CLIP vision tower."""
    calls = []

    def note(module, inputs, output):
        if isinstance(module, hf.CLIPVisionModel):
            calls.append(module)

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield calls


def calls_of_the_start_up_check(model, tower_calls):
    with black.temporary_file() as path:
        load_vlm(model, [path])
    count = len(tower_calls)
    tower_calls.clear()
    return count


# ---- Answering ----


@pytest.mark.parametrize("family", ["llava15", "qwen3_vl", "gemma3"])
def test_every_condition_answers_as_a_plain_generate_does(family, models, study, tmp_path):
    folder, data = study
    flags = {"images": folder / "val2014", "count": 3, "micro_batch_size": 2, "max_new_tokens": 3}
    call(main, "answer", **data, **flags, model=models(family), out=tmp_path)
    (model, encoder), texts = load(models(family)), {}
    Image.new("RGB", (448, 448), "black").save(tmp_path / "plain.png")
    for condition in "sighted", "blind", "instructed":
        rows = read_rows(tmp_path / f"answers-{condition}.jsonl")
        texts[condition] = [row["text"] for row in rows]
        for row in rows:
            assert row["prompt"].endswith(black.INSTRUCTION) == (condition == "instructed")
            photo = folder / f"val2014/{int(row['question_id'].removeprefix('vqav2:')) % 5}.png"
            image = photo if condition == "sighted" else tmp_path / "plain.png"
            assert row["text"] == plain_answer(model, encoder, Query("", image, row["prompt"], 3))
    assert len(texts["blind"]) == 3 and texts["sighted"] != texts["blind"] != texts["instructed"]


def test_the_black_image_is_encoded_once_and_a_rerun_answers_nothing_again(
    models, study, tmp_path, tower_calls, capsys
):
    check = calls_of_the_start_up_check(models("llava15"), tower_calls)
    flags = {"model": models("llava15"), "micro_batch_size": 2, "out": tmp_path}
    for _ in range(2):
        call(
            main,
            "answer",
            "--conditions",
            "blind",
            "instructed",
            **study[1],
            **flags,
            max_new_tokens=2,
        )
    assert len(tower_calls) == 2 * check + 1
    assert capsys.readouterr().out.count("12 were done already") == 2
    with pytest.raises(InputError, match="holds another run .instruction was"):
        call(
            main,
            "answer",
            **study[1],
            **flags,
            max_new_tokens=2,
            conditions="blind",
            instruction="Guess.",
        )


def test_a_text_only_model_answers_as_a_plain_generate_does(llm, study, tmp_path):
    call(
        main,
        "answer",
        **study[1],
        llm=llm,
        count=4,
        max_new_tokens=3,
        instruction="<|im_end|>",
        out=tmp_path,
    )
    model, tokenizer = (
        hf.AutoModelForCausalLM.from_pretrained(llm),
        hf.AutoTokenizer.from_pretrained(llm),
    )
    rows = read_rows(tmp_path / "answers-blind.jsonl") + read_rows(
        tmp_path / "answers-instructed.jsonl"
    )
    assert len(rows) == 8
    for row in rows:
        ids = tokenizer.encode("<|im_start|>") + tokenizer.encode(
            "user\n" + row["prompt"], split_special_tokens=True
        )
        ids += tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n")
        new = model.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)[0, len(ids) :]
        assert row["text"] == tokenizer.decode(new, skip_special_tokens=True).strip()


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("answer", {}, "vqav2 needs --images"),
        ("answer", {"images": ROOT / "docs"}, "5 missing images"),
        ("answer", {"llm": "x", "conditions": "sighted"}, "--llm takes no image"),
        ("answer", {"llm": "x", "max_tiles": 1}, "--llm takes no image"),
        ("align", {"objective": "js", "raters": "nobody"}, "has no rater nobody"),
        ("align", {"objective": "js", "rater_count": 9}, "has 8 raters"),
        ("align", {"objective": "js", "rater_count": 1}, "where the JS loss is 0"),
        ("align", {"objective": "sft", "count": 2}, "leave none to train on"),
        ("report", {"runs": ROOT / "docs"}, "has no answers to these questions"),
    ],
)
def test_bad_input_is_refused_before_a_model_is_loaded(
    command, flags, message, study, tmp_path, capsys
):
    if command != "report" and "llm" not in flags:
        flags = flags | {"model": ROOT / "docs"}
    with pytest.raises(InputError, match=message):
        call(main, command, **study[1], **flags, out=tmp_path)
    assert "loading" not in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["images", "workers", "feature_cache", "adapter"])
def test_align_has_no_flag_that_would_do_nothing(flag, study, tmp_path, capsys):
    with pytest.raises(SystemExit):
        call(main, "align", **study[1], **{flag: 1}, objective="js", model=tmp_path, out=tmp_path)
    assert "unrecognized arguments" in capsys.readouterr().err


def test_a_replaced_photo_is_answered_again_and_not_compared(models, study, tmp_path, capsys):
    photos = shutil.copytree(study[0] / "val2014", tmp_path / "photos")
    flags = {"model": models("llava15"), "images": photos, "max_new_tokens": 1}
    answer = partial(call, main, "answer", "--conditions", "sighted", "blind", **study[1], **flags)
    answer(out=tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    Image.new("RGB", (50, 50), "red").save(photos / "COCO_val2014_000000000000.jpg")
    capsys.readouterr()
    answer(out=tmp_path / "b")
    assert "; 9 were done already" in capsys.readouterr().out  # three questions are on that photo
    with pytest.raises(InputError, match="a saw another photo for vqav2:100"):
        runs = "--runs", tmp_path / "a", tmp_path / "b"
        call(main, "report", *runs, **study[1], condition="blind", out=tmp_path / "report")


@pytest.mark.parametrize(
    ("command", "in_the_way", "similar"),
    [
        ("answer", "black.png", "answers-mine.jsonl"),
        ("align", "metrics.json", "checkpoint-best/adapter_model.safetensors"),
        ("report", "figure1.png", "figure1-edited.png"),
    ],
)
def test_the_users_files_stay_and_a_second_job_is_refused(
    command, in_the_way, similar, models, embedder, study, tmp_path
):
    flags = {
        "answer": {"model": models("llava15"), "conditions": "blind", "max_new_tokens": 1},
        "align": {"model": models("llava15"), "objective": "sft", "epochs": 1},
        "report": {"embedder": embedder},
    }
    run = partial(call, main, command, **study[1], **flags[command], out=tmp_path, overwrite=True)
    write_json(tmp_path / similar, "mine")
    write_json(tmp_path / in_the_way, "mine")
    with pytest.raises(InputError, match=f"{in_the_way} is in the way"):
        run()
    (tmp_path / in_the_way).unlink()
    held = outputs.locked(tmp_path / outputs.LOCK, tmp_path)
    with held, pytest.raises(InputError, match="another job is writing"):
        run()
    run()
    run()
    assert read_json(tmp_path / similar) == "mine"


# ---- Alignment ----


@pytest.mark.parametrize("family", tiny.FAMILIES + tiny.OTHERS)
def test_one_row_on_a_remembered_image_gives_the_plain_losses_and_gradients(
    family, models, tmp_path
):
    path = tmp_path / black.FILE
    path.write_bytes(black.png())
    vlm = load_vlm(models(family), [path])
    photo = tokens.encode_photo(vlm.encoder, path)
    train.inject_lora(vlm.model, 2, 4)
    weights = list(adapters.trained_weights(vlm.model).values())
    part = [
        targets.Example("", "Color?", {"red": 0.7, "red bus": 0.3}),
        targets.Example("", "Dog?", {"no": 1, "yes": 0}),
    ]
    as_pairs = [Pair("", str(path), example.prompt, *example.human) for example in part]
    logp = plain_logprobs(vlm.model, vlm.encoder, as_pairs)
    plain = {"js": equations.js_loss(logp, torch.tensor([[0.7, 0.3], [1, 0]])), "sft": -logp[:, 0]}

    def gradient(loss):
        parts = torch.autograd.grad(loss.sum(), weights, retain_graph=True)
        return torch.cat([part.flatten() for part in parts])

    features.cache(vlm.model, vlm.id, None)
    for objective in "js", "sft", "js":
        ours = losses.training_losses(
            losses.BlindModel(vlm.model, vlm.encoder, photo), part, objective
        )
        assert ours.tolist() == approx(plain[objective].tolist(), abs=1e-4)
        expected = gradient(plain[objective])
        assert (gradient(ours) - expected).norm() < 1e-3 * expected.norm()


def test_the_defaults_are_the_papers():
    parser = cli.parser(None)
    align.add_flags(parser)
    args = vars(parser.parse_args(["--objective", "js", "--out", "x"]))
    paper = {
        "lora_rank": 32,
        "lora_alpha": 64,
        "lr": 2e-5,
        "warmup": 0.05,
        "weight_decay": 0.1,
        "epochs": 5,
    }
    assert args.items() >= (paper | {"validation": 0.2}).items()


@pytest.mark.parametrize("objective", ["sft", "js"])
def test_training_lowers_the_held_out_loss(objective, models, study, tmp_path, tower_calls):
    check = calls_of_the_start_up_check(models("llava15"), tower_calls)
    flags = {"lr": 1e-3, "epochs": 3, "batch_size": 4, "truth": True}
    call(
        main,
        "align",
        **study[1],
        **flags,
        model=models("llava15"),
        objective=objective,
        out=tmp_path,
    )
    rows = json.loads((tmp_path / "metrics.json").read_text())["held_out"]["rows"]
    (test,) = (row for row in rows if (row["part"], row["loss"]) == ("test", objective))
    assert test["after"] < test["before"] and len(tower_calls) == check + 1
    assert all("language_model" in name for name in adapter(tmp_path))


def test_the_best_epoch_is_kept_across_a_resume(models, study, tmp_path, monkeypatch):
    flags = {
        "model": models("llava15"),
        "objective": "js",
        "lr": 0.02,
        "epochs": 4,
        "batch_size": 4,
        "save_every": 3,
    }
    call(main, "align", **study[1], **flags, out=tmp_path / "whole")
    best = align.best_epoch(tmp_path / "whole")
    assert best["step"] <= 6, "only the checkpoint below must have the best weights"
    kept = json.loads((tmp_path / "whole/metrics.json").read_text())["held_out"]["rows"][0]
    assert (kept["part"], kept["loss"], kept["after"]) == (
        "validation",
        "js",
        approx(best["validation_loss"]),
    )
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        schedule = train.warmup_cosine
        patch.setattr(
            train, "warmup_cosine", lambda step, *rest: schedule(step, *rest) / (step != 8)
        )
        call(main, "align", **study[1], **flags, out=tmp_path / "stopped")
    assert list(checkpoints.saved_files(tmp_path / "stopped")) == [6]
    with monkeypatch.context() as patch:  # as if killed once the adapter was written
        patch.setattr(checkpoints, "remove", lambda *_, **__: None)
        call(main, "align", **study[1], **flags, out=tmp_path / "stopped")
    assert checkpoints.saved_files(tmp_path / "stopped")
    call(main, "align", **study[1], **flags, out=tmp_path / "stopped")
    assert not list(tmp_path.glob("stopped/checkpoint-*"))
    for name in adapters.WEIGHTS, "log.jsonl":
        assert (tmp_path / "stopped" / name).read_bytes() == (
            tmp_path / "whole" / name
        ).read_bytes()
    with pytest.raises(InputError, match="holds another run"):
        call(main, "align", **study[1], **flags, rater_count=3, out=tmp_path / "whole")


def test_training_sees_only_its_raters_and_the_test_only_the_others(study):
    items = questions.load(questions.Downloads([study[1]["vqav2"]]))
    responses = people.load(study[1]["people"], items)
    chosen = targets.choose_raters(responses, ["P3"], count=None, seed=42)
    data = targets.make_targets(targets.split(items[:12], 0.2, 0.2, 42), responses, chosen, "")
    rows = read_rows(study[0] / "people/people.jsonl")
    assert data.raters == ["p3"] and len(data.seen) == 9 and len(data.examples["test"]) == 3
    for part, raters in {
        "train": {"p3"},
        "validation": {"p3"},
        "test": set(RATERS) - {"p3"},
    }.items():
        for example in data.examples[part]:
            own = [
                row
                for row in rows
                if row["question_id"] == example.question_id and row["rater"] in raters
            ]
            assert example.human == approx(
                equations.human_distribution(
                    [r["canonical"] for r in own], [r["confidence"] for r in own]
                )
            )


def test_the_hashes_by_which_0_2_1_knew_its_folders_hold(models, study, tmp_path):
    """That release wrote these values for this study. Under others, its runs would not resume."""
    folder, data = study
    assert outputs.read_settings(data["people"])["sheet_hash"] == "17859aa06e04a440"
    answer_blind(study, tmp_path / "answers", model=models("llava15"))
    assert outputs.read_settings(tmp_path / "answers")["questions"] == "c4afe36153d09cd4"
    flags = {"mmstar": folder / "mmstar", "model": models("llava15"), "objective": "js"}
    call(main, "align", **data, **flags, epochs=1, out=tmp_path / "run")
    assert outputs.read_settings(tmp_path / "run")["data_hash"] == "2cadc1f82dfaaf1a"


# ---- Models that come from an aligned one ----


@pytest.fixture(scope="module")
def aligned_run(models, study, tmp_path_factory):
    out = tmp_path_factory.mktemp("aligned")
    call(
        main,
        "align",
        **study[1],
        model=models("llava15"),
        objective="sft",
        epochs=1,
        lr=1e-2,
        out=out,
    )
    return out


def answer_blind(study, out, **model):
    call(main, "answer", **study[1], **model, conditions="instructed", max_new_tokens=1, out=out)


def test_a_merged_adapter_is_reported_as_aligned(aligned_run, study, embedder, tmp_path):
    run = shutil.copytree(aligned_run, tmp_path / "run")
    call(merge.main, adapter=run, out=tmp_path / "merged")
    shutil.rmtree(run)
    answer_blind(study, tmp_path / "m", model=tmp_path / "merged")
    call(main, "report", **study[1], runs=tmp_path / "m", embedder=embedder, out=tmp_path / "out")
    written = read_json(tmp_path / "out/tables.json")
    assert [row["who"] for row in written["table1_vqav2"]["rows"]] == ["People (N=8)"]
    held_out = written["agreement_held_out"]
    assert ("m", "aligned") in [(row["who"], row["kind"]) for row in held_out["rows"]]
    assert "vqav2: 3 questions, 2 raters." in held_out["notes"]


def test_a_model_merged_by_0_2_1_is_traced_through_its_adapter(aligned_run, models, tmp_path):
    run = shutil.copytree(aligned_run, tmp_path / "runs/sft")
    merged, header = tmp_path / "merged", {"format": 1, "versions": {}}
    source = {"adapter": "runs/sft", "adapter_hash": adapters.adapter_hash(run)}
    write_json(merged / "settings.json", header | source | {"model": models("llava15")})
    answered = {"command": "answer", "model": str(merged), "adapter": None, "alignment": None}
    write_json(tmp_path / "answers/settings.json", header | answered)
    expected = lineage.trace(aligned_run)
    assert len(expected.seen) == 9
    assert lineage.of_model(str(merged), None) == lineage.trace(tmp_path / "answers") == expected

    (run / adapters.WEIGHTS).write_bytes(b"trained anew")
    with pytest.raises(InputError, match="runs/sft, which is gone or has changed"):
        lineage.of_model(str(merged), None)
    write_json(merged / "settings.json", header | source | {lineage.TRACED: True})
    assert lineage.of_model(str(merged), None) is None


def test_training_on_top_of_an_alignment_keeps_what_it_saw(aligned_run, study, pairs, tmp_path):
    first = lineage.trace(aligned_run)
    call(train.main, data=pairs, adapter=aligned_run, plain_dpo=True, out=tmp_path / "dpo")
    answer_blind(study, tmp_path / "answers", adapter=tmp_path / "dpo")
    assert lineage.trace(tmp_path / "answers") == first._replace(only_training=False)

    call(merge.main, adapter=tmp_path / "dpo", out=tmp_path / "merged")
    flags = {"model": tmp_path / "merged", "objective": "js", "epochs": 1, "seed": 1}
    call(main, "align", **study[1], **flags, out=tmp_path / "again")
    both = lineage.trace(tmp_path / "again")
    assert both.objective == "js" and set(both.seen) > set(first.seen)
    assert set(both.raters) > set(first.raters)


# ---- The report ----


def test_batched_cosines_are_those_of_plain_mean_pooling(embedder):
    model, tokenizer = (
        hf.AutoModel.from_pretrained(embedder),
        hf.AutoTokenizer.from_pretrained(embedder),
    )
    pairs = [("dog", "a small red bus"), ("cat", "cat"), ("", "dog")]
    means = [
        [model(**tokenizer(t, return_tensors="pt")).last_hidden_state[0].mean(0) for t in pair]
        for pair in pairs
    ]
    plain = [torch.cosine_similarity(a, b, dim=0).item() for a, b in means]
    assert (
        similarity.cosines(str(embedder), pairs, batch_size=3) == approx(plain, abs=1e-5)
        and plain[0] < 0.99
    )


@pytest.mark.filterwarnings("error:Glyph")
def test_a_report_from_answer_files_draws_every_figure(study, embedder, tmp_path, capsys):
    runs = [write_run(tmp_path / "$x_^$", 1), write_run(tmp_path / "_b", 2, range(100, 111))]
    for seed, (objective, raters) in enumerate(
        [("js", ["p3"]), ("sft", ["p3"]), ("js", [])], start=3
    ):
        trained = {"objective": objective, "raters": raters, "seen": []}
        runs.append(
            write_run(
                tmp_path / f"{objective}{len(raters)}",
                seed,
                model="M",
                alignment=trained,
                adapter_hash=str(seed),
            )
        )
    runs.append(write_run(tmp_path / "base", 8, model="M"))
    runs += [write_run(tmp_path / f"llm{seed}", seed, llm="L") for seed in (6, 7)]
    report = partial(
        call, main, "report", "--runs", *runs, **study[1], embedder=embedder, out=tmp_path / "out"
    )
    with pytest.raises(InputError, match="_b has 1 missing sighted answers .*: vqav2:111"):
        report()
    report(subset=True)
    assert [path.stem[-1] for path in sorted((tmp_path / "out").glob("*.png"))] == list("123456")
    assert {f"vqav2: 11 questions, {n} raters." for n in (8, 7)} <= set(
        capsys.readouterr().out.splitlines()
    )
    with pytest.raises(InputError, match="holds another run"):
        report(subset=True, runs=runs[0])


def test_a_separate_sighted_set(study, embedder, tmp_path, capsys):
    data = write_benchmarks(tmp_path, 30)
    labels = read_json(tmp_path / "vqa/val_annotations.json")
    for label in labels["annotations"][13:]:  # question 112 stays on a photo of the study's
        label["image_id"] = label["question_id"]
    write_json(tmp_path / "vqa/val_annotations.json", labels)
    items = questions.load(questions.Downloads([data["vqav2"]]))
    seen = [questions.wording(items[13])]

    runs, apart = [], []
    for name, raters, wrong in ("base", None, 0), ("human", ["p3"], 4), ("control", [], 2):
        settings = {"model": "M", "weights": "W"}
        if raters is not None:
            alignment = {"objective": "js", "raters": raters, "seen": seen}
            settings |= {"adapter_hash": name, "alignment": alignment}
        runs.append(write_run(tmp_path / name, wrong, **settings))
        apart.append(write_settings(tmp_path / f"{name}-apart", "blind answer", **settings))
        rows = [{"question_id": item.id, "text": item.truth[0]} for item in items[12:]]
        for row in rows[2 : 2 + wrong]:
            row["text"] = "9"
        write_rows(apart[-1] / "answers-sighted.jsonl", rows)

    def report(runs, apart):
        flags = {"vqav2": data["vqav2"], "people": study[1]["people"], "embedder": embedder}
        call(main, "report", "--runs", *runs, "--sighted", *apart, **flags, out=tmp_path / "out")

    with pytest.raises(InputError, match="control-apart is of a model that is not among"):
        report(runs[:2], apart)
    with pytest.raises(InputError, match="--sighted is no separate set"):
        report(runs, runs)
    report(runs, apart[::-1])
    assert "2 of its 18 questions are on the study's photos, or in" in capsys.readouterr().out
    written = read_json(tmp_path / "out/tables.json")
    rows = {row["model"]: row for row in written["sighted_set"]["rows"]}
    assert [rows[name]["accuracy"] for name in ("base", "human", "control")] == [100, 75, 87.5]
    assert rows["human"]["change"]["value"] == -25
    row = written["table3"]["rows"][0]
    assert (row["condition"], row["questions"], row["accuracy"]["value"]) == ("sighted", 16, 12.5)
    assert (tmp_path / "out/figure3.png").exists()


@pytest.fixture
def server():
    with judge_server() as running:
        yield running


def test_every_command_of_the_manual(models, llm, embedder, pairs, server, tmp_path, monkeypatch):
    write_study(tmp_path, 9)
    labels = read_json(tmp_path / "vqa/val_annotations.json")
    labels["annotations"][-1]["image_id"] = 5  # the question that the raters did not get
    write_json(tmp_path / "vqa/val_annotations.json", labels)
    shutil.copy(tmp_path / "val2014/0.png", tmp_path / f"val2014/COCO_val2014_{5:012}.jpg")
    rows = read_rows(tmp_path / "mmstar/rows.jsonl")
    for row in rows:
        photo = pairs.with_name(f"{row['index'] % 5}.png")
        row["image"] = base64.b64encode(photo.read_bytes()).decode()
    write_rows(tmp_path / "mmstar/rows.jsonl", rows)
    write_pope(tmp_path / "pope")
    stand_ins = {
        "Qwen/Qwen3-VL-4B-Instruct": models("qwen3_vl"),
        "Qwen/Qwen3-4B": llm,
        similarity.MINILM: embedder,
    }
    for name, folder in stand_ins.items():
        shutil.copytree(folder, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    model, _ = load(str(tmp_path / "Qwen/Qwen3-VL-4B-Instruct"))
    train.inject_lora(model, 2, 4)
    untrained = adapters.in_training(model, 2, 4)
    config = adapters.peft_config(untrained, str(tmp_path / "Qwen/Qwen3-VL-4B-Instruct"))
    write_json(tmp_path / "runs/dadpo" / adapters.CONFIG, config)
    (tmp_path / "runs/dadpo" / adapters.WEIGHTS).write_bytes(adapters.to_bytes(untrained.tensors))
    server.reply = fair_judge
    for module, *words in documented_commands(ROOT / "docs/blind.md"):
        assert module == "extras.blind"
        words = [server.url if "://" in word else word for word in words]
        main(words + {"answer": ["--max-new-tokens=1"], "align": ["--epochs=1"]}.get(words[0], []))

    written = json.loads((tmp_path / "study/aligned/tables.json").read_text())
    assert [row["objective"] for row in written["table3"]["rows"]] == ["js", "js", "sft", "sft"]
    assert [row["who"] for row in written["table1_mmstar"]["rows"]] == [
        "People (N=8)",
        "vlm",
        "llm",
    ]
    trained = json.loads((tmp_path / "runs/js/settings.json").read_text())["alignment"]
    tested = json.loads((tmp_path / "runs/js/split.json").read_text())["test"]
    held_out = written["agreement_held_out"]
    unseen = {row["who"] for row in held_out["rows"] if row["kind"] == "person"}
    assert len(trained["raters"]) == 6 and unseen == set(RATERS) - set(trained["raters"])
    assert (
        f"vqav2: {sum(key.startswith('vqav2') for key in tested)} questions, 2 raters."
        in held_out["notes"]
    )
    (row,) = json.loads((tmp_path / "study/pope/tables.json").read_text())["adapters"]["rows"]
    assert (row["benchmark"], row["questions"]) == ("pope", 18)
    assert row["gain change"]["value"] is None  # a random model says neither yes nor no
    for name in "answers-sighted.jsonl", "answers-instructed.jsonl":  # this adapter's B is 0
        base, adapted = (tmp_path / f"study/pope-{run}" / name for run in ("base", "dadpo"))
        assert read_rows(base) == read_rows(adapted)
