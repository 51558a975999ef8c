"""extras.ask against `model.generate`."""

import shutil

import pytest
from helpers import call, load, read_rows
from test_answering import plain_answer
from test_eval import forbid_models

import train
from eval import Query
from extras import ask
from score import InputError

PROMPT = "Describe this image."


def test_a_folder_without_and_with_an_adapter(models, scored, pairs, tmp_path, capsys):
    run, photos, out = tmp_path / "run", tmp_path / "photos", tmp_path / "answers.jsonl"
    call(train.main, data=scored, out=run, lr=0.02, lora_rank=4, epochs=2)
    (photos / "trip").mkdir(parents=True)
    for i, name in enumerate(["a.PNG", "trip/b.png"]):
        shutil.copy(pairs.parent / f"{i}.png", photos / name)
    for name in "notes.txt", "._a.PNG":
        (photos / name).write_text("no photo")
    call(ask.main, images=photos, prompt=PROMPT, adapter=run, max_new_tokens=6, out=out)

    model, encoder = load(models("llava15"))
    queries = [Query(name, str(photos / name), PROMPT, 6) for name in ("a.PNG", "trip/b.png")]
    base = [(query.where, None, plain_answer(model, encoder, query)) for query in queries]
    train.load_adapter(model, run)
    tuned = [(query.where, str(run), plain_answer(model, encoder, query)) for query in queries]
    rows = [(row["image"], row["adapter"], row["answer"]) for row in read_rows(out)]
    assert rows == [base[0], tuned[0], base[1], tuned[1]] and base[0][2] != tuned[0][2]
    assert f"a.PNG: {PROMPT}\n  [base] {base[0][2]}\n  [adapter] {tuned[0][2]}\n" in capsys.readouterr().out
    assert sorted(tmp_path.iterdir()) == [out, photos, run]

    call(ask.main, images=photos / "a.PNG", prompt=PROMPT, adapter=run, max_new_tokens=6, adapter_only=True)
    assert f"a.PNG: {PROMPT}\n  [adapter] {tuned[0][2]}\n" in capsys.readouterr().out


def test_samples_differ_and_follow_the_seed(models, pairs, tmp_path):
    flags = {"images": pairs.parent / "0.png", "prompt": PROMPT, "model": models("llava15"), "max_new_tokens": 6}
    runs = []
    for seed in 0, 0, 1:
        call(ask.main, samples=3, temperature=1, seed=seed, out=tmp_path / "out.jsonl", overwrite=True, **flags)
        runs.append([row["answer"] for row in read_rows(tmp_path / "out.jsonl")])
    assert len(set(runs[0])) == 3 and runs[0] == runs[1] != runs[2]


def test_bad_input_is_refused_before_a_model_is_loaded(pairs, tmp_path, monkeypatch, capsys):
    forbid_models(monkeypatch)
    with pytest.raises(InputError, match="neither a photo nor a folder with photos"):
        call(ask.main, images=tmp_path, prompt=PROMPT)
    with pytest.raises(InputError, match="pairs.jsonl exists"):
        call(ask.main, images=pairs.parent, prompt=PROMPT, out=pairs)
    with pytest.raises(SystemExit):
        call(ask.main, images=pairs.parent, prompt=PROMPT, samples=2)
    assert "would all be the same" in capsys.readouterr().err
