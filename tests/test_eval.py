"""eval.py as users call it: published answers against the official scorers' results, and tiny models from photos."""

import json
import os
import random
import shutil
import sys
from argparse import Namespace
from collections import Counter

import pytest
import tiny
from helpers import call, launch, load, read_rows, write_rows
from test_answering import plain_answer

import eval as evaluation
import score
import train
from score import InputError


def read(path):
    return json.loads(path.read_text())


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def evaluate(benchmark, out, main=evaluation.main, **flags):
    call(main, benchmark, out=out, **flags)
    return read(out / "metrics.json")


def summed_counts(out):
    return sum((Counter(row["counts"]) for row in read_rows(out / "counts.jsonl")), Counter())


def need_nltk():
    try:
        evaluation.nltk_tools()
    except InputError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


def forbid_models(monkeypatch):
    monkeypatch.setattr(score, "load_model", lambda *_: pytest.fail("a model was loaded before the input was checked"))


def write_pope(folder):
    """Three splits of six questions on helpers.write_images' photos; the questions with label yes are the same."""
    folder.mkdir(exist_ok=True)
    for split, absent in {"adversarial": "cat", "popular": "car", "random": "bus"}.items():
        asked = [(f"{i}.png", name, label) for i in range(3) for name, label in (("dog", "yes"), (absent, "no"))]
        rows = [
            {"question_id": i, "image": image, "text": f"Is there a {name} in the image?", "label": label}
            for i, (image, name, label) in enumerate(asked, start=1)
        ]
        write_rows(folder / f"coco_pope_{split}.json", rows)
    return folder


def write_coco(folder, pairs):
    """COCO 2014 as it unpacks: image 1 has an annotated dog and a couch in a caption, image 2 only a caption."""
    categories = [{"id": 18, "name": "dog"}, {"id": 17, "name": "cat"}]
    for split, objects, captions in [
        ("val", {1: 18}, {1: "A puppy on two Sofas.", 2: "A man."}),
        ("train", {3: 17}, {3: "A kitten."}),
    ]:
        rows = [{"image_id": image, "category_id": category} for image, category in objects.items()]
        write(folder / f"annotations/instances_{split}2014.json", {"categories": categories, "annotations": rows})
        rows = [{"image_id": image, "caption": caption} for image, caption in captions.items()]
        write(folder / f"annotations/captions_{split}2014.json", {"annotations": rows})
    (folder / "synonyms.txt").write_text("person, man\ndog, puppy\ncat, kitten\ncouch, sofa\nbus\nhot dog\n")
    (folder / "val2014").mkdir()
    for i in 1, 2:
        shutil.copy(pairs.parent / f"{i}.png", folder / f"val2014/COCO_val2014_{i:012}.jpg")
    return folder


@pytest.fixture
def pope(tmp_path):
    return write_pope(tmp_path / "pope")


@pytest.fixture
def pope_answers(pope):
    """Right on every question."""
    return [
        {"question_id": offset + row["question_id"], "prompt": row["text"], "text": row["label"].title()}
        for split, offset in evaluation.POPE_OFFSETS.items()
        for row in read_rows(pope / f"coco_pope_{split}.json")
    ]


@pytest.fixture
def amber(tmp_path):
    folder = tmp_path / "amber"
    labels = [
        {"type": "generative", "truth": ["dog", "table"], "hallu": ["bus"]},
        {"type": "discriminative-hallucination", "truth": "no"},
        {"type": "discriminative-attribute-number", "truth": "yes"},
        {"type": "relation", "truth": "no"},
    ]
    asked = ["Describe this image.", "Is there a bus?", "Are there two dogs?", "Is the dog on the table?"]
    write(folder / "annotations.json", [{"id": i} | label for i, label in enumerate(labels, start=1)])
    queries = [{"id": i, "image": f"{i % 2}.png", "query": query} for i, query in enumerate(asked, start=1)]
    write(folder / "query/query_all.json", queries)
    write(folder / "relation.json", {"dog": ["puppy"], "table": ["desk"], "bus": [], "cat": [], "sign": []})
    (folder / "safe_words.txt").write_text("sign\n")
    return folder


# ---- Published answers ----


def test_pope_equals_the_official_scorer_in_any_order(shared, tmp_path):
    folder = shared / "benchmarks"
    expected = read(folder / "expected.json")["pope"]["pope/answers_llava-v1.5-13b.jsonl"]
    rows = read_rows(folder / "pope/answers_llava-v1.5-13b.jsonl")
    random.Random(0).shuffle(rows)
    answers = write_rows(tmp_path / "shuffled.jsonl", rows)
    metrics = evaluate("pope", tmp_path / "out", data=folder / "pope/coco_2023-08", answers=answers)
    assert metrics["f1"] == pytest.approx(100 * expected["mean_F1_not_printed"])
    rates = {"accuracy": "Accuracy", "precision": "Precision", "recall": "Recall", "f1": "F1 score"}
    for split in evaluation.POPE_OFFSETS:
        official = {key: 100 * expected[split][name] for key, name in (rates | {"yes_ratio": "Yes ratio"}).items()}
        official |= {key: expected[split][key.upper()] for key in ("tp", "fp", "tn", "fn")}
        assert metrics[split] == pytest.approx(official)
    with pytest.raises(InputError, match="another revision.*90 missing ids"):
        evaluate("pope", tmp_path / "new", data=folder / "pope/coco", answers=answers)


def test_pope_asks_llavas_questions_and_parses_as_the_official_scorer(shared):
    folder = shared / "benchmarks"
    args = Namespace(data=folder / "pope/coco_2023-08", source=None)
    llava = {
        row["question_id"]: (row["image"], row["text"]) for row in read_rows(folder / "pope/llava_pope_test.jsonl")
    }
    assert {q.id: (q.image, q.prompt) for q in evaluation.pope_questions(args)} == llava
    cases = read(folder / "parser_cases.json")["pope"]
    assert [[text, "yes" if evaluation.pope_says_yes(text) else "no"] for text, _ in cases] == cases


def test_amber_descriptions_equal_the_official_scorer(shared, tmp_path):
    need_nltk()
    data = shared / "benchmarks/amber"
    answers, names = data / "answers_llava-v1.5-7b.json", read(data / "relation.json")
    nouns = {str(row["id"]): evaluation.amber_nouns(row["response"], names) for row in read(answers)[:1004]}
    assert nouns == read(data / "official_nouns_llava-v1.5-7b.json")
    metrics = evaluate("amber", tmp_path, data=data, answers=answers, task="generative")
    expected = read(data.parent / "expected.json")["amber"][f"amber/{answers.name}"]["generative"]
    expected = expected["en_core_web_lg 3.8.0"]
    assert all(metrics[name.lower()] == expected[name] for name in ("CHAIR", "Cover", "Hal", "Cog"))
    ours = "nouns", "wrong", "truth", "covered", "hallu", "imagined", "clean", "descriptions"
    counts = summed_counts(tmp_path)
    assert [counts[name] for name in ours] == list(expected["counts"].values())


def test_amber_yes_no_answers_equal_the_official_scorer(shared, tmp_path):
    data = shared / "benchmarks/amber"
    answers = data / "answers_llava-v1.5-7b.json"
    metrics = evaluate("amber", tmp_path, data=data, answers=answers, task="discriminative")
    expected = read(data.parent / "expected.json")["amber"][f"amber/{answers.name}"]["discriminative_first_word"]
    for group in "overall", "existence", "attribute", "state", "number", "action", "relation":
        assert metrics[group] == {name.lower(): value for name, value in expected[group].items()}
    assert (metrics["f1"], metrics["unparsed"]) == (expected["overall"]["F1"], expected["left_alone"])
    assert (metrics["questions"], metrics["subset"], "hal" in metrics) == (14216, False, False)


@pytest.mark.parametrize("name", ["captions_llava-v1.5.jsonl", "objhal_answers_300.jsonl"])
def test_chair_equals_the_original_scorer(name, shared, tmp_path):
    data = shared / "benchmarks/chair"
    expected = read(data.parent / "expected.json")["chair"][f"chair/{name}"]["original"]
    metrics = evaluate("chair", tmp_path, data=data, answers=data / name)
    assert metrics["chair_s"] == pytest.approx(100 * expected["CHAIRs"])
    assert metrics["chair_i"] == pytest.approx(100 * expected["CHAIRi"], abs=0.05)
    assert round(metrics["recall"], 1) == round(100 * expected["Recall"], 1)


def test_the_word_tables_are_the_official_ones(shared):
    folder = shared / "benchmarks"
    rules = read(folder / "chair/word_rules.json")
    phrases = {words: value for words, value in rules["two_word_phrases"].items() if words.count(" ") == 1}
    assert evaluation.chair_tables(folder / "chair/synonyms.txt")[1] == phrases
    assert (
        rules["singular_exceptions"].items() <= dict(p.split(":") for p in evaluation.CHAIR_SINGULARS.split()).items()
    )
    mentions, official = (
        evaluation.chair_rules(folder / "chair"),
        read(folder / "chair/official_objects_llava-v1.5.json"),
    )
    captions = read_rows(folder / "chair/captions_llava-v1.5.jsonl")
    assert {str(row["image_id"]): mentions(row["caption"]) for row in captions} == official


# ---- Joining on ids ----


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda rows: rows[2:], r"has 2 missing ids \(--subset scores the others\): 1, 2$"),
        (lambda rows: rows + rows[:2], r"has 2 duplicate ids: 1 \(line 19\), 2 \(line 20\)$"),
        (lambda rows: [*rows, {"question_id": 7, "text": "No"}], r"has 1 unknown ids: 7 \(line 19\)$"),
        (lambda rows: [rows[0] | {"prompt": "Is there a dog in the imange?"}, *rows[1:]], r"1 .*revision.*\(line 1\)$"),
        (lambda rows: [{"text": "No"}], "line 1: no field 'question_id'"),
        (lambda rows: [rows[0] | {"text": None}], "line 1: 'text' must be str, not None"),
        (lambda rows: [], r"18 missing ids .* 5, \.\.\.$"),
    ],
)
def test_damaged_answers_are_refused(damage, message, pope, pope_answers, tmp_path):
    answers = write_rows(tmp_path / "answers.jsonl", damage(pope_answers))
    with pytest.raises(InputError, match=message) as error:
        evaluate("pope", tmp_path / "out", data=pope, answers=answers)
    assert str(error.value).count(str(answers)) == 1
    assert not (tmp_path / "out").exists()


def test_a_subset_is_marked(pope, pope_answers, tmp_path):
    answers = write_rows(tmp_path / "part.jsonl", [pope_answers[0] | {"text": "Maybe"}, *pope_answers[1:4]])
    metrics = evaluate("pope", tmp_path / "out", data=pope, answers=answers, subset=True)
    assert [metrics[key] for key in ("subset", "questions", "f1", "yes_ratio", "unparsed")] == [True, 4, 100, 50, 1]


def test_one_pope_file_takes_its_own_ids_or_llavas(pope, pope_answers, tmp_path):
    own = [{"question_id": i, "answer": row["text"]} for i, row in enumerate(pope_answers[6:12], start=1)]
    for i, rows in enumerate([own, pope_answers[6:12]]):
        answers = write_rows(tmp_path / f"{i}.jsonl", rows)
        metrics = evaluate("pope", tmp_path / str(i), data=pope / "coco_pope_random.json", answers=answers)
        assert (metrics["random"]["tp"], metrics["random"]["tn"], "popular" in metrics) == (3, 3, False)


def test_results_and_the_users_answers_are_never_replaced_silently(pope, pope_answers, tmp_path):
    first = write_rows(tmp_path / "answers_first.jsonl", pope_answers)
    second = write_rows(tmp_path / "answers_second.jsonl", [row | {"text": "No"} for row in pope_answers])
    assert evaluate("pope", tmp_path, data=pope, answers=first)["f1"] == 100
    with pytest.raises(InputError, match="holds another run"):
        evaluate("pope", tmp_path, data=pope, answers=second)
    assert evaluate("pope", tmp_path, data=pope, answers=second, overwrite=True)["f1"] == 0
    with pytest.raises(SystemExit):
        evaluate("pope", tmp_path, data=pope, answers=tmp_path / "answers.jsonl", overwrite=True)
    assert read_rows(first) == pope_answers
    run = write(tmp_path / "run/settings.json", {"lr": 1}).parent
    with pytest.raises(InputError, match="holds another run"):
        evaluate("pope", run, data=pope, answers=first)


# ---- Worked by hand ----


def test_amber_by_hand(amber, tmp_path):
    need_nltk()
    # The cat is similar to the dog and covers it, the sign is safe, and the buses are imagined.
    texts = ["There is a cat under a sign, and two buses.", "no, none.", "Yes", "I think not"]
    answers = write(tmp_path / "given.json", [{"id": i, "response": text} for i, text in enumerate(texts, start=1)])
    metrics = evaluate("amber", tmp_path / "out", data=amber, answers=answers)
    assert [metrics[key] for key in ("chair", "cover", "hal", "cog", "unparsed")] == [33.3, 50.0, 100.0, 99.9, 1]
    assert metrics["overall"] == {"accuracy": 66.6, "precision": 99.9, "recall": 50.0, "f1": 66.6}
    assert [row["response"] for row in read(tmp_path / "out/answers.json")] == [texts[0], "No", "Yes", texts[3]]
    write(answers, [*read(answers), {"id": 5, "response": "No"}])
    with pytest.raises(InputError, match=r"has 1 unknown ids: 5 \(row 5\)$"):
        evaluate("amber", tmp_path / "task", data=amber, answers=answers, task="generative")


def test_any_nltk_splits_words_as_3_8_1_did():
    need_nltk()
    tokens = evaluation.nltk_tools()[0]("A 'dog' sign\N{EM DASH}the man's\nhat, an 'x', the cat's “toy.” It is.")
    assert " ".join(tokens) == "A 'dog ' sign\N{EM DASH}the man's hat , an ' x ' , the cat 's “ toy. ” It is ."


def test_amber_without_nltk_stops_before_the_model(amber, pairs, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nltk", None)
    monkeypatch.setattr(evaluation, "nltk_tools", evaluation.nltk_tools.__wrapped__)
    forbid_models(monkeypatch)
    with pytest.raises(InputError, match="pip install nltk"):
        evaluate("amber", tmp_path / "out", data=amber, images=pairs.parent)
    answers = write(tmp_path / "given.json", [{"id": i, "response": "No"} for i in (2, 3, 4)])
    assert evaluate("amber", tmp_path / "out", data=amber, answers=answers, task="discriminative")["yes_ratio"] == 0


def test_chair_by_hand_from_cocos_annotations(pairs, tmp_path):
    data = write_coco(tmp_path, pairs)
    captions = {1: "Dogs on a couch, and a dog.", "000000000002": "Men with a hot dog. A bus.", 3: "A cat."}
    answers = write_rows(tmp_path / "given.jsonl", [{"image_id": i, "caption": c} for i, c in captions.items()])
    metrics = evaluate("chair", tmp_path / "out", data=data, answers=answers)
    assert [metrics[key] for key in ("chair_s", "chair_i", "recall")] == pytest.approx([100 / 3, 100 / 6, 100])
    with pytest.raises(InputError, match=r"1 unknown ids: 9 \(line 1\)"):
        evaluate("chair", tmp_path / "new", data=data, answers=write_rows(answers, [{"image_id": 9, "caption": ""}]))
    write(data / "annotations/captions_val2014.json", {"images": []})
    with pytest.raises(InputError, match="captions_val2014.json is not in COCO's layout"):
        evaluate("chair", tmp_path / "new", data=data, answers=answers)


# ---- From photos ----


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_pope_with_an_adapter_from_train(family, models, pairs, pope, tmp_path):
    data = write_rows(tmp_path / "pairs.jsonl", [row | {"beta_hat": 1.0} for row in read_rows(pairs)[:2]])
    run, out = tmp_path / "run", tmp_path / "out"
    call(train.main, data=data, images=pairs.parent, model=models(family), out=run, lr=0.02, lora_rank=4, epochs=2)
    metrics = evaluate("pope", out, data=pope, images=pairs.parent, adapter=run, max_new_tokens=3)
    rows = read_rows(out / "answers.jsonl")
    assert metrics["questions"] == len(rows) == 18

    model, encoder = load(models(family))
    queries = [evaluation.Query("", str(pairs.parent / f"{i}.png"), rows[2 * i]["prompt"], 3) for i in range(2)]
    base = [plain_answer(model, encoder, query) for query in queries]
    train.load_adapter(model, run)
    assert [rows[0]["text"], rows[2]["text"]] == [plain_answer(model, encoder, query) for query in queries] != base


def test_amber_from_photos_and_again_from_its_answers(amber, models, pairs, tmp_path):
    need_nltk()
    flags = {"images": pairs.parent, "model": models("llava15"), "max_new_tokens": 6}
    metrics = evaluate("amber", tmp_path / "out", data=amber, **flags)
    assert {"chair", "cover", "hal", "cog", "f1"} <= metrics.keys() and metrics["answer_words"] > 0
    assert evaluate("amber", tmp_path / "again", data=amber, answers=tmp_path / "out/answers.json") == metrics


def test_chair_from_photos_and_again_from_its_answers(models, pairs, tmp_path):
    data = write_coco(tmp_path, pairs)
    flags = {"data": data, "images": data / "val2014", "model": models("llava15"), "max_new_tokens": 6}
    metrics = evaluate("chair", tmp_path / "out", **flags)
    assert [row["image_id"] for row in read_rows(tmp_path / "out/answers.jsonl")] == [1, 2]
    assert evaluate("chair", tmp_path / "again", data=data, answers=tmp_path / "out/answers.jsonl") == metrics
    assert evaluate("chair", tmp_path / "one", count=1, **flags)["questions"] == 1


def test_missing_images_stop_the_run_unless_a_subset_is_asked_for(models, pairs, pope, tmp_path, monkeypatch):
    shutil.copy(pairs.parent / "1.png", pope)
    flags = {"data": pope, "images": pope, "model": models("llava15"), "max_new_tokens": 1}
    metrics = evaluate("pope", tmp_path / "part", subset=True, **flags)
    assert (metrics["questions"], metrics["subset"]) == (6, True)
    forbid_models(monkeypatch)
    with pytest.raises(InputError, match="2 missing images .*: 0.png, 2.png"):
        evaluate("pope", tmp_path / "out", **flags)
    with pytest.raises(InputError, match="holds another run .*max_new_tokens was 1, is 2"):
        evaluate("pope", tmp_path / "part", subset=True, **flags | {"max_new_tokens": 2})


def test_overwrite_does_not_take_a_training_runs_settings(scored, pairs, pope, tmp_path):
    call(train.main, data=scored, out=(run := tmp_path / "run"))
    before = read(run / "settings.json")
    with pytest.raises(InputError, match="holds another command's adapter_model"):
        evaluate("pope", run, data=pope, images=pairs.parent, adapter=run, overwrite=True)
    assert read(run / "settings.json") == before


def test_a_stopped_run_and_two_ranks_give_the_files_of_a_plain_run(models, pairs, pope, tmp_path, monkeypatch):
    flags = {"data": pope, "images": pairs.parent, "model": models("llava15"), "max_new_tokens": 4}
    flags["micro_batch_size"] = 1
    evaluate("pope", tmp_path / "plain", **flags)
    launch("eval.py", "pope", ranks=2, out=tmp_path / "ranks", **flags)
    assert sorted(len(read_rows(path)) for path in (tmp_path / "ranks").glob("journal-*")) == [1, 2]

    batches, generate = [], evaluation.generate

    def stop_at_the_second_batch(*args):
        batches.append(args)
        if len(batches) == 2:
            raise KeyboardInterrupt
        return generate(*args)

    monkeypatch.setattr(evaluation, "generate", stop_at_the_second_batch)
    with pytest.raises(KeyboardInterrupt):
        evaluate("pope", tmp_path / "stopped", **flags)
    evaluate("pope", tmp_path / "stopped", **flags)
    assert len(batches) == 4  # three images, and the one that was cut short
    for name in "answers.jsonl", "counts.jsonl", "metrics.json":
        assert len({(tmp_path / run / name).read_text() for run in ("plain", "ranks", "stopped")}) == 1
