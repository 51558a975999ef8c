"""The rule-based benchmarks of extras.benchmarks: published answers, then tiny models on invented downloads."""

import base64
import csv
import random
import shutil
from argparse import Namespace
from functools import partial

import pytest
import test_eval
from helpers import read_rows, write_rows
from test_eval import forbid_models, need_nltk, read, summed_counts, write, write_coco

import eval as evaluation
from extras.benchmarks import mme, mmstar, objhal, vqa
from extras.benchmarks.__main__ import main
from score import InputError

evaluate = partial(test_eval.evaluate, main=main)


@pytest.fixture
def published(shared):
    return shared / "benchmarks"


def official(published, benchmark, name):
    return read(published / "expected.json")[benchmark][name]


def shuffled(path, folder):
    rows = read_rows(path)
    random.Random(0).shuffle(rows)
    return write_rows(folder / "shuffled.jsonl", rows)


def place(pairs, i, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(pairs.parent / f"{i}.png", path)


def embed(pairs, i):
    return base64.b64encode((pairs.parent / f"{i}.png").read_bytes()).decode()


def write_tsv(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], dialect="excel-tab")
        writer.writeheader()
        writer.writerows(rows)


# ---- Published answers ----


@pytest.mark.parametrize("name", ["answers_llava-v1.5-13b.jsonl", "answers_lavin"])
def test_mme_equals_the_official_scorer(name, published, tmp_path):
    answers, expected = published / "mme" / name, official(published, "mme", f"mme/{name}")
    answers = answers if answers.is_dir() else shuffled(answers, tmp_path)
    metrics = evaluate("mme", tmp_path / "out", data=published / "mme", answers=answers)
    assert all(metrics[key] == pytest.approx(value) for key, value in expected.items())
    for labels in (published / "mme/labels").iterdir():
        written = (tmp_path / "out/answers.tasks" / labels.name).read_text().splitlines()
        assert [line.rpartition("\t")[0] for line in written] == labels.read_text().splitlines()


def test_mme_asks_llavas_questions(published):
    prompts = [question.prompt for question in mme.questions(Namespace(data=published / "mme"))]
    assert sorted(prompts) == sorted(row["text"] for row in read_rows(published / "mme/llava_mme.jsonl"))


def test_gqa_equals_the_official_scorer(published, tmp_path):
    name = "gqa/answers_llava-v1.5-13b_subset.jsonl"
    metrics = evaluate("gqa", tmp_path / "out", data=published / "gqa", answers=shuffled(published / name, tmp_path))
    counts = summed_counts(tmp_path / "out")
    ours = {"questions": metrics["questions"], "Accuracy": round(metrics["accuracy"], 2)}
    ours |= {form.title(): round(value, 2) for form, value in metrics["form"].items()}
    ours["structural"] = {k: [round(v, 2), counts[f"structural: {k}"]] for k, v in metrics["structural"].items()}
    assert ours == official(published, "gqa", name)


def test_seed_equals_the_official_scorer(published, tmp_path):
    name = "seed/answers_llava-v1.5-13b.jsonl"
    metrics = evaluate("seed", tmp_path / "out", data=published / "seed", answers=shuffled(published / name, tmp_path))
    ours = [metrics["questions"], summed_counts(tmp_path / "out")["right"], round(metrics["accuracy"], 2)]
    assert ours == list(official(published, "seed", name).values())


def test_vqa_equals_the_official_scorer_on_every_question(published, tmp_path):
    name = "vqa/answers_llava-v1.5-13b.json"
    metrics = evaluate("vqav2", tmp_path, data=published / "vqa", answers=published / name)
    ours = [metrics["questions"], round(metrics["accuracy_as_is"], 2), round(metrics["accuracy"], 2)]
    assert ours == list(official(published, "vqa", name).values())
    humans = {q.id: q.truth[0] for q in vqa.questions(Namespace(data=published / "vqa", split=None))}
    rows, expected = read(tmp_path / "answers.json"), read(published / "vqa/official_per_question.json")
    for variant, key in {"as_is": "text", "llava_preprocessed": "answer"}.items():
        scores = {str(row["question_id"]): 100 * vqa.accuracy(row[key], humans[row["question_id"]]) for row in rows}
        assert scores == pytest.approx(expected[variant])


def test_mmstar_equals_the_official_scorer(published, tmp_path):
    name = "mmstar/answers_llava-next-34b.jsonl"
    answers = shuffled(published / name, tmp_path)
    metrics = evaluate("mmstar", tmp_path / "out", data=published / "mmstar", answers=answers)
    ours = {"final score": metrics["accuracy"]} | metrics["category"] | metrics["subcategory"]
    assert ours == pytest.approx({key: 100 * value for key, value in official(published, "mmstar", name).items()})


def test_objhal_equals_the_official_scorers(published, tmp_path):
    name = "chair/objhal_answers_300.jsonl"
    flags = {"data": published / "chair", "answers": published / name}
    metrics, expected = evaluate("objhal", tmp_path, **flags), official(published, "chair", name)
    assert (metrics["rules"], metrics["subset"]) == ("chair", False)
    assert metrics["chair_s"] == pytest.approx(100 * expected["original"]["CHAIRs"])
    assert metrics["chair_i"] == pytest.approx(100 * expected["original"]["CHAIRi"], abs=0.05)
    need_nltk()
    metrics = evaluate("objhal", tmp_path, rules="rlhf-v", **flags)
    names = {"chair_s": "CHAIRs", "chair_s_refine": "CHAIRs_refine", "chair_i": "CHAIRi", "recall": "obj_rec"}
    assert all(metrics[key] == pytest.approx(100 * expected["rlhfv_no_gpt"][name]) for key, name in names.items())


def test_the_refined_rules_equal_the_official_ones_on_a_second_file(published):
    need_nltk()
    name = "chair/captions_llava-v1.5.jsonl"
    mentions, truth = objhal.refined_rules(published / "chair"), read(published / "chair/gt_objects.json")
    rows = [
        evaluation.chair_tally_objects(mentions(row["caption"]), truth[str(row["image_id"])])
        for row in read_rows(published / name)
    ]
    ours = [len(rows), *(sum(row[key] for row in rows) for key in ("any wrong", "mentions", "wrong"))]
    assert ours == list(official(published, "chair", name)["rlhfv_no_gpt"]["counts"].values())


def test_objhal_without_its_question_file_still_knows_a_part(published, tmp_path):
    rows = read_rows(published / "chair/objhal_answers_300.jsonl")
    flags = {"data": published / "chair", "answers": write_rows(tmp_path / "part.jsonl", rows[:298])}
    with pytest.raises(InputError, match="2 missing ids"):
        evaluate("objhal", tmp_path / "out", **flags)
    assert evaluate("objhal", tmp_path / "out", subset=True, **flags)["subset"]


def test_parser_cases(published):
    cases = read(published / "parser_cases.json")
    assert [[text, mme.parse(text) or "other"] for text, _ in cases["mme"]] == cases["mme"]
    assert [[text, list(mmstar.chosen_letter(text) or "")] for text, _ in cases["mmstar"]] == cases["mmstar"]
    for text, humans, expected in cases["vqa_accuracy [prediction, human answers, percent]"]:
        assert 100 * vqa.accuracy(text, humans) == pytest.approx(expected), text
    normalised = cases["vqa_normalise [text, official, llava_preprocessing]"]
    assert [[text, vqa.normalise(text), vqa.preprocess(text)] for text, *_ in normalised] == normalised


def test_vqa_restores_only_the_official_contractions():
    assert vqa.normalise("Isnt whats couldnt've oclock") == "isn't what's couldn't've o'clock"
    assert vqa.normalise("its well were shed lets shes ive") == "its well were shed lets shes ive"


def test_vqa_from_real_photos(shared, models, tmp_path):
    flags = {"data": shared / "data/vqav2", "images": shared / "data/coco/images", "model": models("llava15")}
    metrics = evaluate("vqav2", tmp_path, subset=True, max_new_tokens=1, **flags)
    assert (metrics["questions"], metrics["subset"]) == (15, True)


# ---- Invented downloads. Each function lays one out, and returns answers with the metrics worked by hand. ----


def write_objhal(data, pairs):
    need_nltk()
    write_coco(data, pairs).joinpath("synonyms.txt").rename(data / "synonyms_refine.txt")
    rows = [{"image_id": i, "question": f"Describe photo {i}.", "image": embed(pairs, i)} for i in (1, 2, 3)]
    write_rows(data / objhal.QUESTIONS, rows)
    texts = {1: "Assistant:Dogs on a bus.", 2: "Nothing.", 3: "A cat."}
    expected = {"chair_s": 100 / 3, "chair_s_refine": 50, "chair_i": 100 / 3, "no_object": 1, "rules": "rlhf-v"}
    return [{"image_id": i, "prompt": f"Describe photo {i}.", "text": text} for i, text in texts.items()], expected


def write_mme(data, pairs):
    rows, release = [], data / "MME_Benchmark_release_version"
    for i, (image, texts, answers) in enumerate(
        [
            ("count/1.jpg", "count/1.txt", ["Yes", "No"]),
            ("scene/images/1.jpg", "scene/questions_answers_YN/1.txt", ["Yes", "Yes"]),
            ("code_reasoning/1.png", "code_reasoning/1.txt", ["I think\tso", "None\nat all"]),
        ]
    ):
        place(pairs, i, release / image)
        (release / texts).parent.mkdir(exist_ok=True)
        (release / texts).write_text("A dog? Please answer yes or no.\tYes\nA cat?  Please answer yes or no.\tNo\n")
        prompts = [text + evaluation.SHORT for text in ("A dog?", "A cat?")]
        rows += [{"question_id": image, "prompt": prompt, "text": text} for prompt, text in zip(prompts, answers)]
    return rows, {"perception": 250, "cognition": 50, "yes_ratio": 50, "unparsed": 1}


def write_gqa(data, pairs):
    records = {}
    for i, (answer, kind) in enumerate([("yes", "verify"), ("dog", "query"), ("red", "query"), ("no", "verify")]):
        place(pairs, i, data / f"images/n{i}.jpg")
        records[f"0{i}"] = {"question": f"Q{i}?", "answer": answer, "imageId": f"n{i}", "isBalanced": i < 3}
        records[f"0{i}"]["types"] = {"structural": kind}
    write(data / "testdev_balanced_questions.json", records)
    write(data / "val_balanced_questions.json", {})
    rows = [{"question_id": f"0{i}", "text": text} for i, text in enumerate(["Yes.", "Dog", "It is red"])]
    return rows, {"accuracy": 200 / 3, "form": {"binary": 100, "open": 50}, "yes_ratio": 100, "unparsed": 0}


def write_seed(data, pairs):
    questions = []
    for i, key in enumerate(["7", "8", "9", "v0"]):
        place(pairs, i, data / f"SEED-Bench-image/10{i}_5")
        row = {"question_id": key, "question": f"Q{i}?", "answer": "A", "data_id": f"10{i}_5"}
        row |= {"data_type": "image" if i < 3 else "video", "question_type_id": [1, 1, 2, 10][i]}
        questions.append(row | {f"choice_{letter}": letter * 2 for letter in "abcd"})
    write(data / "SEED-Bench.json", {"question_type": {"Scene": 1, "Count": 2, "Action": 10}, "questions": questions})
    rows = [{"question_id": key, "text": text} for key, text in {7: "A", 8: "A.", 9: "B"}.items()]
    return rows, {"accuracy": 100 / 3, "dimension": {"Scene": 50, "Count": 0}, "unparsed": 1}


def write_vqa(data, pairs):
    humans = [("yes/no", ["yes"] * 10), ("number", ["2"] * 2 + ["3"] * 8), ("other", ["dog"] * 10)]
    for split in "train2014", "val2014":
        questions = [{"question_id": i, "image_id": i % 2, "question": f"Q{i}?"} for i in range(3)]
        write(data / f"v2_OpenEnded_mscoco_{split}_questions.json", {"questions": questions})
        labels = [
            {"question_id": i, "image_id": i % 2, "answer_type": kind, "answers": [{"answer": a} for a in answers]}
            for i, (kind, answers) in enumerate(humans)
        ]
        write(data / f"v2_mscoco_{split}_annotations.json", {"annotations": labels})
    for i in 0, 1:
        place(pairs, i, data / f"val2014/COCO_val2014_{i:012}.jpg")
    rows = [{"question_id": i, "answer": text} for i, text in enumerate(["Yes", "Two.", "cat"])]
    return rows, {"accuracy": 160 / 3, "accuracy_as_is": 20, "answer_type": {"yes/no": 100, "number": 60, "other": 0}}


def write_mmstar(data, pairs):
    data.mkdir()
    question = 'Which "one"?\nOptions: A: this, B: that'
    rows = [{"index": i, "question": question, "answer": "B", "category": f"c{i % 2}"} for i in range(3)]
    write_tsv(data / "MMStar.tsv", [row | {"l2_category": "x", "image": embed(pairs, row["index"])} for row in rows])
    rows = [{"index": i, "prediction": text} for i, text in enumerate(["(B) that", "Answer: B", None])]
    return rows, {"accuracy": 100 / 3, "category": {"c0": 50, "c1": 0}, "unparsed": 1}


DOWNLOADS = {  # how to lay it out, what the official scorer reads, and the first prompt with its token limit
    "objhal": (write_objhal, "answers.jsonl", "Describe photo 1.", 1024),
    "mme": (write_mme, "answers.tasks", "A dog?\nAnswer the question using a single word or phrase.", 128),
    "gqa": (write_gqa, "answers.jsonl", "Q0?" + evaluation.SHORT, 128),
    "seed": (
        write_seed,
        "answers.upload.jsonl",
        "Q0?\nA. aa\nB. bb\nC. cc\nD. dd\nAnswer with the option's letter from the given choices directly.",
        128,
    ),
    "vqav2": (write_vqa, "answers.json", "Q0?" + evaluation.SHORT, 128),
    "mmstar": (
        write_mmstar,
        "answers.tsv",
        'Which "one"?\nOptions: A: this, B: that\nAnswer the question directly.',
        32,
    ),
}


@pytest.mark.parametrize("name", DOWNLOADS)
def test_from_photos_and_again_from_the_official_file(name, models, pairs, tmp_path):
    (lay_out, official_file, prompt, limit), data, out = DOWNLOADS[name], tmp_path / "data", tmp_path / "out"
    rows, _ = lay_out(data, pairs)
    flags = {"images": data / "val2014"} if name == "vqav2" else {}  # the others bring their images
    metrics = evaluate(name, out, data=data, model=models("llava15"), max_length=200, **flags)
    assert (metrics["questions"], metrics["subset"]) == (len(rows), False) and metrics["answer_words"] > 0
    assert [read(out / "settings.json")[key] for key in ("first_prompt", "token_limits")] == [prompt, [limit]]
    assert evaluate(name, tmp_path / "again", data=data, answers=out / official_file) == metrics


@pytest.mark.parametrize("name", DOWNLOADS)
def test_by_hand_and_with_damaged_answers(name, pairs, tmp_path):
    rows, expected = DOWNLOADS[name][0](tmp_path / "data", pairs)

    def scored(out, rows, **flags):
        answers = write_rows(tmp_path / "given.jsonl", rows)
        return evaluate(name, tmp_path / out, data=tmp_path / "data", answers=answers, **flags)

    metrics = scored("whole", rows[::-1])
    assert all(metrics[key] == pytest.approx(value) for key, value in expected.items()), metrics
    assert scored("part", rows[1:], subset=True)["subset"]
    with pytest.raises(InputError, match="has 1 missing ids"):
        scored("bad", rows[1:])
    with pytest.raises(InputError, match=rf"has 1 duplicate ids: .* \(line {len(rows) + 1}\)"):
        scored("bad", rows + rows[:1])
    with pytest.raises(InputError, match="another revision|1 unknown ids"):  # MME's question is part of its id
        scored("bad", [rows[0] | {"question": "Other?", "prompt": "Other?"}, *rows[1:]])


def test_gqa_writes_and_reads_the_official_predictions(pairs, tmp_path):
    rows, _ = write_gqa(tmp_path / "data", pairs)
    answers = write_rows(tmp_path / "given.jsonl", [*rows, {"question_id": "03", "text": "not balanced"}])
    metrics = evaluate("gqa", tmp_path / "out", data=tmp_path / "data", answers=answers)
    assert read(tmp_path / "out/answers.json")[0] == {"questionId": "00", "prediction": "yes"}
    assert evaluate("gqa", tmp_path / "again", data=tmp_path / "data", answers=tmp_path / "out/answers.json") == metrics


def test_seed_passes_over_videos_and_an_id_that_the_download_repeats(pairs, tmp_path):
    rows, expected = write_seed(tmp_path, pairs)
    content = read(tmp_path / "SEED-Bench.json")
    write(tmp_path / "SEED-Bench.json", content | {"questions": content["questions"][:1] + content["questions"]})
    rows = [{"question_id": 7, "text": "D"}, *rows, {"question_id": "v0", "text": "A"}]
    metrics = evaluate("seed", tmp_path / "out", data=tmp_path, answers=write_rows(tmp_path / "given.jsonl", rows))
    assert metrics["accuracy"] == pytest.approx(expected["accuracy"])


def test_mmstar_reads_a_table_as_people_save_it(pairs, tmp_path):
    _, expected = write_mmstar(tmp_path / "data", pairs)
    (tmp_path / "given.TSV").write_text("Index \tPrediction\r\n0\tB\r\n \r\n1\tA\r\n2\t\r\n", "utf-8-sig")
    metrics = evaluate("mmstar", tmp_path / "out", data=tmp_path / "data", answers=tmp_path / "given.TSV")
    assert metrics["category"] == expected["category"]


def test_mmstar_reads_a_spreadsheet(pairs, tmp_path):
    book = pytest.importorskip("openpyxl", reason="needs openpyxl").Workbook()
    rows, expected = write_mmstar(tmp_path / "data", pairs)
    for cells in [rows[0].keys(), *(row.values() for row in rows)]:
        book.active.append(list(cells))
    book.save(tmp_path / "given.xlsx")
    metrics = evaluate("mmstar", tmp_path / "out", data=tmp_path / "data", answers=tmp_path / "given.xlsx")
    assert metrics["category"] == expected["category"]


@pytest.mark.parametrize(
    "name, file, old, new, message",
    [
        ("mmstar", "MMStar.tsv", "\tx\t", "\tx\t*", "MMStar.tsv, row 2: 'image' is not base64"),
        ("mmstar", "MMStar.tsv", "\tB\t", "\tE\t", "MMStar.tsv, row 2: 'answer' must be a letter"),
        ("mmstar", "MMStar.tsv", "\tx\t", "\t", "MMStar.tsv, row 2: 5 cells"),
        ("mme", "MME_Benchmark_release_version/count/1.txt", "\tNo", " No", "1.txt, line 2: expected question, label"),
        ("gqa", "testdev_balanced_questions.json", '"types"', '"kinds"', "json, id 00: no field 'structural'"),
        ("seed", "SEED-Bench.json", '"choice_c"', '"c"', "json, row 1: no field 'choice_c'"),
        ("vqav2", "v2_OpenEnded_mscoco_val2014_questions.json", '_id": 2', '_id": 5', "row 3: .* has no id 2"),
        ("objhal", objhal.QUESTIONS, '"image_id": 2', '"image_id": 9', "1 images missing from its COCO .*: 9"),
    ],
)
def test_a_damaged_download_is_named_before_a_model_is_loaded(
    name, file, old, new, message, pairs, tmp_path, monkeypatch
):
    data = tmp_path / "data"
    DOWNLOADS[name][0](data, pairs)
    (data / file).write_text((data / file).read_text().replace(old, new))
    forbid_models(monkeypatch)
    with pytest.raises(InputError, match=message):
        evaluate(name, tmp_path / "out", data=data, images=data)
