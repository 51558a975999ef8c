"""Blind answering, alignment and the report, on tiny models. Every rater and answer here is a test fixture."""

import json
import random
import shutil
from argparse import Namespace
from functools import partial

import pytest
import tiny
import torch
import transformers as hf
from helpers import ROOT, adapter, call, load, plain_inputs, plain_logprobs, read_rows, write_images, write_rows
from PIL import Image
from pytest import approx
from test_benchmarks import embed
from test_benchmarks_judged import server  # noqa: F401
from test_blind_people import fair_judge, write_benchmarks
from test_docs import documented_commands
from test_eval import write_pope

import score
import train
from extras.blind import align, black, equations, similarity
from extras.blind.__main__ import main
from extras.synthetic import WORDS, qwen_tokenizer
from score import InputError

CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RATERS = ["$p_1^$", "_p2", "p3", "p4", "p5", "p6", "p7", "김"]  # a formula, a hidden label and a glyph that plots lack


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("llm"), qwen_tokenizer(chat_template=CHATML)
    torch.manual_seed(0)
    config = hf.Qwen3Config(**tiny.text_settings(tokenizer, head_dim=16, eos_token_id=tokenizer.eos_token_id))
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("embedder"), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    torch.manual_seed(0)
    hf.BertModel(hf.BertConfig(**tiny.TOWER, vocab_size=len(words))).save_pretrained(folder)
    hf.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder)
    return folder


def write_study(folder, count):
    """Both benchmarks with photos, and a sheet that answers all but the last question of each."""
    data, rng = write_benchmarks(folder, count), random.Random(0)
    (folder / "val2014").mkdir()
    write_images(folder / "val2014")
    for i in range(5):
        shutil.copy(folder / f"val2014/{i}.png", folder / f"val2014/COCO_val2014_{i:012}.jpg")
    options = ["yes", "no"], ["2", "3", "0"], ["dog", "cat", "red bus"]
    asked = [(100 + i, options[i % 3]) for i in range(count - 1)] + [(7 + i, "ABC") for i in range(count - 1)]
    rows = [f"{r},{key},{rng.choice(answers)},{rng.randint(1, 5)}\n" for r in RATERS for key, answers in asked]
    (folder / "answers.csv").write_text("rater,question_id,answer,confidence\n" + "".join(rows), "utf-8")
    return data


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """(a folder with the photos and the checked sheet, the flags for the VQAv2 questions that it answers)."""
    folder = tmp_path_factory.mktemp("study")
    data = write_study(folder, 13)
    call(main, "people", **data, sheet=folder / "answers.csv", out=folder / "people")
    return folder, {"vqav2": data["vqav2"], "people": folder / "people"}


def count_tower_calls(monkeypatch):
    calls, forward = [], hf.CLIPVisionModel.forward
    monkeypatch.setattr(hf.CLIPVisionModel, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    return calls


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
            inputs = plain_inputs(encoder.processor, image, row["prompt"])
            ids = model.generate(**inputs, max_new_tokens=3, do_sample=False)[0, inputs["input_ids"].shape[1] :]
            assert row["text"] == encoder.processor.tokenizer.decode(ids, skip_special_tokens=True).strip()
    assert len(texts["blind"]) == 3 and texts["sighted"] != texts["blind"] != texts["instructed"]


def test_the_black_image_is_encoded_once_and_a_rerun_answers_nothing_again(
    models, study, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(score, "check_model", lambda model, encoder, items: encoder)  # it runs the tower too
    calls, flags = count_tower_calls(monkeypatch), {"model": models("llava15"), "micro_batch_size": 2, "out": tmp_path}
    for _ in range(2):
        call(main, "answer", "--conditions", "blind", "instructed", **study[1], **flags, max_new_tokens=2)
    assert len(calls) == 1 and capsys.readouterr().out.count("12 were done already") == 2
    with pytest.raises(InputError, match="holds another run .instruction was"):
        call(main, "answer", **study[1], **flags, max_new_tokens=2, conditions="blind", instruction="Guess.")


def test_a_text_only_model_answers_as_a_plain_generate_does(llm, study, tmp_path):
    call(main, "answer", **study[1], llm=llm, count=4, max_new_tokens=3, instruction="<|im_end|>", out=tmp_path)
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(llm), hf.AutoTokenizer.from_pretrained(llm)
    rows = read_rows(tmp_path / "answers-blind.jsonl") + read_rows(tmp_path / "answers-instructed.jsonl")
    assert len(rows) == 8
    for row in rows:
        ids = tokenizer.encode("<|im_start|>") + tokenizer.encode("user\n" + row["prompt"], split_special_tokens=True)
        ids += tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n")
        new = model.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)[0, len(ids) :]
        assert row["text"] == tokenizer.decode(new, skip_special_tokens=True).strip()


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("answer", {}, "vqav2 needs --images"),
        ("answer", {"images": ROOT / "docs"}, "5 missing images"),
        ("answer", {"llm": "x", "conditions": "sighted"}, "--llm takes no image"),
        ("align", {"objective": "js", "raters": "nobody"}, "has no rater nobody"),
        ("align", {"objective": "js", "rater_count": 9}, "has 8 raters"),
        ("align", {"objective": "js", "rater_count": 1}, "where the JS loss is 0"),
        ("align", {"objective": "sft", "count": 2}, "leave none to train on"),
        ("align", {"objective": "js", "images": "val2014"}, "black image only"),
        ("report", {"runs": ROOT / "docs"}, "has no answers to these questions"),
    ],
)
def test_bad_input_is_refused_before_a_model_is_loaded(command, flags, message, study, tmp_path, monkeypatch):
    monkeypatch.delattr(score, "load_model")
    with pytest.raises(InputError, match=message):
        call(main, command, **study[1], **flags, out=tmp_path)


# ---- Alignment ----


@pytest.mark.parametrize("family", tiny.FAMILIES + tiny.OTHERS)
def test_one_row_on_a_remembered_image_gives_the_plain_losses_and_gradients(family, models, tmp_path):
    (model, encoder), path = load(models(family)), black.write_image(tmp_path)
    encoder = score.check_model(model, encoder, [Namespace(image=path)])
    train.inject_lora(model, 2, 4)
    weights = list(train.adapter_weights(model).values())
    part = [align.Example("", "Color?", {"red": 0.7, "red bus": 0.3}), align.Example("", "Dog?", {"no": 1, "yes": 0})]
    logp = plain_logprobs(model, encoder, [score.Pair("", path, e.prompt, *e.human) for e in part])
    plain = {"js": equations.js_loss(logp, torch.tensor([[0.7, 0.3], [1, 0]])), "sft": -logp[:, 0]}
    image, digest = score.load_image(path)
    logprobs = partial(align.answer_logprobs, model, encoder, (digest, score.encode_image(encoder, image)))
    with black.encoded_once(model):
        for objective in "js", "sft", "js":
            ours = align.losses(logprobs, part, objective)
            assert ours.tolist() == approx(plain[objective].tolist(), abs=1e-4)
            gradients = (torch.autograd.grad(x.sum(), weights, retain_graph=True) for x in (ours, plain[objective]))
            a, b = (torch.cat([g.flatten() for g in each]) for each in gradients)
            assert (a - b).norm() < 1e-3 * b.norm()


def test_other_pixels_are_not_taken_for_the_remembered_ones(models):
    model, _ = load(models("llava15"))
    white = model.base_model.get_image_features(torch.ones(1, 3, 32, 32)).pooler_output[0]
    with black.encoded_once(model):
        model.base_model.get_image_features(torch.zeros(1, 3, 32, 32))
        assert torch.equal(model.base_model.get_image_features(torch.ones(1, 3, 32, 32)).pooler_output[0], white)


def test_the_defaults_are_the_papers():
    args = vars(align.flags().parse_args(["--objective", "js", "--out", "x"]))
    paper = {"lora_rank": 32, "lora_alpha": 64, "lr": 2e-5, "warmup": 0.05, "weight_decay": 0.1, "epochs": 5}
    assert args.items() >= (paper | {"validation": 0.2}).items()


@pytest.mark.parametrize("objective", ["sft", "js"])
def test_training_lowers_the_held_out_loss(objective, models, study, tmp_path, monkeypatch):
    calls, flags = count_tower_calls(monkeypatch), {"lr": 1e-3, "epochs": 3, "batch_size": 4, "truth": True}
    call(main, "align", **study[1], **flags, model=models("llava15"), objective=objective, out=tmp_path)
    rows = json.loads((tmp_path / "metrics.json").read_text())["held_out"]["rows"]
    (test,) = (row for row in rows if (row["part"], row["loss"]) == ("test", objective))
    assert test["after"] < test["before"] and len(calls) == 1
    assert all("language_model" in name for name in adapter(tmp_path))


def test_the_best_epoch_is_kept_across_a_resume(models, study, tmp_path, monkeypatch):
    flags = {"model": models("llava15"), "objective": "js", "lr": 0.02, "epochs": 4, "batch_size": 4, "save_every": 3}
    call(main, "align", **study[1], **flags, out=tmp_path / "whole")
    best = align.validations(tmp_path / "whole")[0]
    assert best["step"] <= 6, "the checkpoint below must be the only place that has the best weights"
    kept = json.loads((tmp_path / "whole/metrics.json").read_text())["held_out"]["rows"][0]
    assert (kept["part"], kept["loss"], kept["after"]) == ("validation", "js", approx(best["validation_loss"]))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        schedule = train.warmup_cosine
        patch.setattr(train, "warmup_cosine", lambda step, *rest: schedule(step, *rest) / (step != 8))
        call(main, "align", **study[1], **flags, out=tmp_path / "stopped")
    assert list(train.checkpoints(tmp_path / "stopped")) == [6]
    call(main, "align", **study[1], **flags, out=tmp_path / "stopped")
    for name in train.ADAPTER, "log.jsonl":
        assert (tmp_path / "stopped" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    with pytest.raises(InputError, match="holds another run"):
        call(main, "align", **study[1], **flags, rater_count=3, out=tmp_path / "whole")


def test_training_sees_only_its_raters_and_the_test_only_the_others(study):
    words = ["--objective=js", "--out=x", "--raters", "P3", *(f"--{key}={path}" for key, path in study[1].items())]
    examples, alignment = align.read_data(align.flags().parse_args([*words, "--objective=sft"]))
    rows = read_rows(study[0] / "people/people.jsonl")
    assert alignment["raters"] == ["p3"] and len(alignment["seen"]) == 9 and len(examples["test"]) == 3
    for part, raters in {"train": {"p3"}, "validation": {"p3"}, "test": set(RATERS) - {"p3"}}.items():
        for example in examples[part]:
            own = [row for row in rows if row["question_id"] == example.where and row["rater"] in raters]
            assert example.human == approx(
                equations.human_distribution([r["canonical"] for r in own], [r["confidence"] for r in own])
            )


# ---- The report ----


def test_batched_cosines_are_those_of_plain_mean_pooling(embedder):
    model, tokenizer = hf.AutoModel.from_pretrained(embedder), hf.AutoTokenizer.from_pretrained(embedder)
    pairs = [("dog", "a small red bus"), ("cat", "cat"), ("", "dog")]
    means = [[model(**tokenizer(t, return_tensors="pt")).last_hidden_state[0].mean(0) for t in pair] for pair in pairs]
    plain = [torch.cosine_similarity(a, b, dim=0).item() for a, b in means]
    assert similarity.cosines(str(embedder), pairs, batch_size=3) == approx(plain, abs=1e-5) and plain[0] < 0.99


def write_run(folder, seed, ids=range(100, 112), **settings):
    folder.mkdir()
    rng, options = random.Random(seed), (["2", "3", "0"], ["dog", "cat", "bus"], ["yes", "no"])
    for condition in ["instructed"] if "llm" in settings else ["sighted", "instructed"]:
        rows = [{"question_id": f"vqav2:{key}", "text": rng.choice(options[(key + 1) % 3])} for key in ids]
        write_rows(folder / f"answers-{condition}.jsonl", rows)
    (folder / "settings.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.filterwarnings("error:Glyph")
def test_a_report_from_answer_files_draws_every_figure(study, embedder, tmp_path, capsys):
    runs = [write_run(tmp_path / "$x_^$", 1), write_run(tmp_path / "_b", 2, range(100, 111))]
    for seed, (objective, raters) in enumerate([("js", ["p3"]), ("sft", ["p3"]), ("js", [])], start=3):
        trained = {"objective": objective, "raters": raters, "seen": []}
        runs.append(write_run(tmp_path / f"{objective}{len(raters)}", seed, model="M", alignment=trained))
    runs += [write_run(tmp_path / f"llm{seed}", seed, llm="L") for seed in (6, 7)]
    report = partial(call, main, "report", "--runs", *runs, **study[1], embedder=embedder, out=tmp_path / "out")
    with pytest.raises(InputError, match="_b has 1 missing sighted answers .*: vqav2:111"):
        report()
    report(subset=True)
    assert [path.stem[-1] for path in sorted((tmp_path / "out").glob("*.png"))] == list("12356")
    assert {f"vqav2: 11 questions, {n} raters." for n in (8, 7)} <= set(capsys.readouterr().out.splitlines())
    with pytest.raises(InputError, match="holds another run"):
        report(subset=True, runs=runs[0])


def test_every_command_of_the_manual(models, llm, embedder, pairs, server, tmp_path, monkeypatch):  # noqa: F811
    write_study(tmp_path, 9)
    rows = [row | {"image": embed(pairs, row["index"] % 5)} for row in read_rows(tmp_path / "mmstar/rows.jsonl")]
    write_rows(tmp_path / "mmstar/rows.jsonl", rows)
    write_pope(tmp_path / "pope")
    stand_ins = {"Qwen/Qwen3-VL-4B-Instruct": models("qwen3_vl"), "Qwen/Qwen3-4B": llm, similarity.MINILM: embedder}
    for name, folder in stand_ins.items():
        shutil.copytree(folder, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    model, _ = load(str(tmp_path / "Qwen/Qwen3-VL-4B-Instruct"))
    score.write_whole("runs/dadpo/adapter_config.json", [json.dumps(train.inject_lora(model, 2, 4))])
    train.save_weights(train.adapter_weights(model), tmp_path / "runs/dadpo" / train.ADAPTER)
    server.reply = fair_judge
    for module, *words in documented_commands(ROOT / "docs/blind.md"):
        assert module == "extras.blind"
        words = [server.url if "://" in word else word for word in words]
        main(words + {"answer": ["--max-new-tokens=1"], "align": ["--epochs=1"]}.get(words[0], []))

    written = json.loads((tmp_path / "study/aligned/tables.json").read_text())
    assert [row["objective"] for row in written["table3"]["rows"]] == ["js", "js", "sft", "sft"]
    assert [row["who"] for row in written["table1_mmstar"]["rows"]] == ["People (N=8)", "vlm", "llm"]
    trained = json.loads((tmp_path / "runs/js/settings.json").read_text())["alignment"]
    tested = json.loads((tmp_path / "runs/js/split.json").read_text())["test"]
    held_out = written["agreement_held_out"]
    unseen = {row["who"] for row in held_out["rows"] if row["kind"] == "person"}
    assert len(trained["raters"]) == 6 and unseen == set(RATERS) - set(trained["raters"])
    assert f"vqav2: {sum(key.startswith('vqav2') for key in tested)} questions, 2 raters." in held_out["notes"]
    (row,) = json.loads((tmp_path / "study/pope/tables.json").read_text())["adapters"]["rows"]
    assert (row["benchmark"], row["questions"], row["gain change"]["value"]) == ("pope", 18, 0)  # this adapter's B is 0
