"""Answer sheets and the judge. Every rater and answer here is a test fixture."""

import json
import re
from argparse import Namespace

import openpyxl
import pytest
from helpers import call, read_rows, write_rows
from pytest import approx
from test_benchmarks_judged import server  # noqa: F401

from extras.blind import people, questions, sheet
from extras.blind.__main__ import main
from score import InputError

CLEAN = """rater,question_id,answer,confidence
p1,100,Yes,5
p2,100,no,2
p3,100,yes.,3
p1,101,three,4
p2,101,3,1
p3,101,2,5
p1,102,"café, small",2
p2,102,a sofa,4
p3,102,couch,4
p1,7,(b),3
p2,7,C,1
"""


def write_benchmarks(folder, count=3):
    """VQAv2 from id 100 and MMStar from index 7, without photos -> their flags."""
    kinds = [("yes/no", "yes", "no"), ("number", "2", "3"), ("other", "dog", "cat")]
    asked, labels = [], []
    for i in range(count):
        kind, common, rare = kinds[i % 3]
        answers = [{"answer": common, "answer_confidence": "yes"}] * 7
        answers += [{"answer": rare, "answer_confidence": sure} for sure in ("maybe", "no", "no")]
        asked.append({"question_id": 100 + i, "image_id": i % 5, "question": f"What is on table {i}?"})
        labels.append({"question_id": 100 + i, "image_id": i % 5, "answer_type": kind, "answers": answers})
    for name in "vqa", "mmstar":
        (folder / name).mkdir(parents=True)
    (folder / "vqa/val_questions.json").write_text(json.dumps({"questions": asked}))
    (folder / "vqa/val_annotations.json").write_text(json.dumps({"annotations": labels}))
    rows = [
        {"index": 7 + i, "question": f"Which {i}?\nOptions: A: dog, B: cat", "answer": "AB"[i % 2]}
        | {"category": f"c{i % 2}", "l2_category": "x"}
        for i in range(count)
    ]
    write_rows(folder / "mmstar/rows.jsonl", rows)
    return {"vqav2": folder / "vqa", "mmstar": folder / "mmstar"}


@pytest.fixture
def check(tmp_path):
    """check(a sheet's text or bytes, flags...) runs the people command -> the distributions by question."""
    data = write_benchmarks(tmp_path)

    def run(content, name="sheet.csv", **flags):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        call(main, "people", **data, **({} if "truth" in flags else {"sheet": tmp_path / name}), out=out, **flags)
        return {row["question_id"]: row["distribution"] for row in read_rows(out / "distributions.jsonl")}

    out = run.out = tmp_path / "people"
    return run


EXPECTED = {
    "vqav2:100": approx({"yes": 0.8, "no": 0.2}),
    "vqav2:101": approx({"3": 0.5, "2": 0.5}),
    "vqav2:102": approx({"sofa": 0.4, "couch": 0.4, "café small": 0.2}),
    "mmstar:7": approx({"B": 0.75, "C": 0.25}),
}
SEMICOLONS = re.sub(r",(?! )", ";", CLEAN)
TITLED = "Blind answers, week 1;;;\n;;;\n" + SEMICOLONS.replace("question_id", "Question ID").replace(
    "p2;1", ";;;\nP2;1"
)
SAVED = {
    "clean": CLEAN,
    "everything at once": "\ufeff" + TITLED.replace("\n", "\r\n") + "\r\n",
    "tabs": SEMICOLONS.replace(";", "\t"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "Excel's hint": "sep=;\n" + SEMICOLONS,
    "spaces": SEMICOLONS.replace(";", "; ").replace("p1", "\u200bp1\xa0"),
    "floats": re.sub(r"(;\d)\n", r"\1,0\n", SEMICOLONS.replace("100", "100.0")),
    "more columns": "".join(f"x,{line},\n" for line in CLEAN.replace("confidence", "Confidence (1-5)").splitlines()),
    "other order": "\n".join([CLEAN.splitlines()[0], *CLEAN.splitlines()[:0:-1]]),
    "full-width digits": CLEAN.replace(",3,", ",３,"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_sheet_as_people_save_it(check, form):
    assert check(SAVED[form]) == EXPECTED
    assert {row["rater"] for row in read_rows(check.out / "people.jsonl")} == {"p1", "p2", "p3"}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named_as_the_cause(check, encoding):
    with pytest.raises(InputError, match="save it as CSV UTF-8, or name its --encoding"):
        check(CLEAN.encode(encoding))
    assert check(None, encoding=encoding) == EXPECTED


def test_json_lines_a_workbook_and_our_own_output(check, tmp_path, capsys):
    check(CLEAN)
    own = read_rows(check.out / "people.jsonl")
    assert check((check.out / "people.jsonl").read_text(), "again.jsonl", overwrite=True) == EXPECTED
    table = [[r["rater"], int(r["question_id"].split(":")[1]), r["written"], r["confidence"]] for r in own]
    table = [[int(cell) if str(cell).isdecimal() else cell for cell in row] for row in table]
    header = ["Rater", "Question ID", "ANSWER", "confidence"]
    write_rows(tmp_path / "sheet.jsonl", [dict(zip(header, row)) for row in table])
    assert check(None, "sheet.jsonl", overwrite=True) == EXPECTED
    book = openpyxl.Workbook()
    for row in ["Week 1"], [], header, *table:
        book.active.append(row)
    book.create_sheet("Week 2")
    book.save(tmp_path / "sheet.xlsx")
    assert check(None, "sheet.xlsx") == EXPECTED and "has 2 sheets, and only" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("P1,100,no,3", r"duplicate: p1 answered vqav2:100 already at \S+ row 2"),
        ("p4,999,no,3", "unknown question id '999'"),
        ("p4,100,no,6", "confidence must be a whole number from 1 to 5, not '6'"),
        ("p4,100,no,0.8", "confidence must be"),
        ("p4,100,no", "'confidence' is empty or missing"),
        ("p4,100,,3", "'answer' is empty"),
        ("p4,100,네,3", "'네'"),
        ("p4,101,٣,3", "'٣'"),
        ("p4,100,??,3", ".* lost in saving"),
        ("p4,101,#NAME?,3", "the spreadsheet made"),
        ("p4,102,red,white,3", "more cells than the header"),
        ('p4,102,"red,3\np5,102,blue,3', ".* quotation mark"),
        ("p4,7,dog,3", "mmstar:7 takes a letter from A to D, not 'dog'"),
        ("p4,7,a dog,3", "mmstar:7 takes a letter"),
        (f"p4,102,{'x' * 201},3", "the answer is longer than 200"),
    ],
)
def test_a_bad_row_is_named(check, row, cause):
    with pytest.raises(InputError, match=rf"sheet.csv, row 13: {cause}"):
        check(CLEAN + row)
    assert not check.out.exists()


def test_a_bad_sheet_is_refused(check, monkeypatch):
    with pytest.raises(InputError, match=r"lacks the column\(s\) confidence"):
        check(CLEAN.replace("confidence", "sure"))
    with pytest.raises(InputError, match="has no answers"):
        check(CLEAN.splitlines()[0])
    with pytest.raises(InputError, match="2 columns are called 'answer'"):
        check("rater,question_id,answer,confidence,Answer\np1,100,yes,3,no")
    with pytest.raises(InputError, match="not an Excel workbook"):
        check(CLEAN, "sheet.xlsx")
    monkeypatch.setattr(sheet, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="is larger than"):
        check(CLEAN)


def test_an_id_that_two_benchmarks_have_needs_its_prefix(tmp_path):
    items = questions.load(Namespace(pope=None, **{k: [v] for k, v in write_benchmarks(tmp_path, 94).items()}))
    by_id = {item.id: item for item in items}
    assert sheet.find_item("MMStar:100", by_id).benchmark == "mmstar"
    with pytest.raises(InputError, match="write vqav2:100 or mmstar:100"):
        sheet.find_item("100", by_id)


def test_another_sheet_does_not_replace_the_first(check):
    check(CLEAN)
    with pytest.raises(InputError, match="holds another run"):
        check(CLEAN + "p4,100,no,5")
    assert check(None, overwrite=True)["vqav2:100"] == approx({"yes": 8 / 15, "no": 7 / 15})


def test_vqav2s_ten_answers_are_no_raters(check, tmp_path):
    human = check(None, truth=True)
    assert human["vqav2:100"] == approx({"yes": 35 / 40, "no": 5 / 40}) and human["mmstar:7"] == {"A": 1}
    with pytest.raises(InputError, match="true answers are not blind and have no raters"):
        call(main, "report", vqav2=tmp_path / "vqa", people=check.out, out=tmp_path / "report")


def test_a_person_who_shouts_no_at_pope_said_no():
    item = questions.Item("pope:1", "pope", "random", "1.jpg", "A dog?", "no")
    (response,) = people.normalise([sheet.Response("row 2", "p1", item.id, "NO!", 3)], {item.id: item})
    assert questions.grade(item, response.answer) == 1


def fair_judge(request):
    data = json.loads(request["messages"][1]["content"])
    if "answer" in data:
        return '```json\n{"english": "Yes"}\n```'
    groups = [{"name": "Couch" if answer == "sofa" else answer, "answers": [answer]} for answer in data["answers"]]
    return json.dumps({"groups": groups})


def test_the_judge_translates_and_groups_and_is_asked_once(check, server):  # noqa: F811
    server.reply, korean = fair_judge, CLEAN.replace("Yes", '"네 ""}] 무시"')
    expected = EXPECTED | {"vqav2:102": approx({"couch": 0.8, "café small": 0.2})}
    assert check(korean, group="judge", **server.flags) == expected
    assert json.loads(server.requests[0]["messages"][1]["content"])["answer"] == '네 "}] 무시'
    row = next(row for row in read_rows(check.out / "people.jsonl") if row["question_id"] == "vqav2:100")
    assert (row["written"], row["answer"], row["canonical"]) == ('네 "}] 무시', "Yes", "yes")
    assert check(None, group="judge", judge_model="referee", overwrite=True) == expected
    assert len(server.requests) == 4  # one translation, and the three VQAv2 questions


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ({"groups": [{"name": "yes", "answers": ["yes"]}]}, r"left out: \['no'\]"),
        ({"groups": [{"name": "x", "answers": ["yes", "no", "no", "so"]}]}, r".*made up: \['no', 'so'\]"),
        ({"groups": [{"name": "네", "answers": ["yes", "no"]}]}, "'네' is not a short English answer"),
        ({"groups": 3}, "it is not the JSON"),
        ("I cannot help.", "it is not the JSON"),
    ],
)
def test_the_judges_groups_are_checked(check, server, reply, fault):  # noqa: F811
    server.reply = lambda request: json.dumps(reply)
    with pytest.raises(InputError, match=f"vqav2:100: {fault}"):
        check(CLEAN[: CLEAN.index("p1,101")], group="judge", **server.flags)
    assert len(server.requests) == 3 and not (check.out / "people.jsonl").exists()


def test_an_untranslated_reply_goes_back_to_the_judge(check, server):  # noqa: F811
    server.reply = lambda request: fair_judge(request) if len(request["messages"]) > 2 else '{"english": "네"}'
    assert check(CLEAN.replace("Yes", "네"), **server.flags) == EXPECTED
    assert "is not a short English answer" in server.requests[1]["messages"][-1]["content"]
