"""extras.pairs and extras.audit, on a tiny model that invents a cat."""

import base64
import io
import re
import shlex
from html.parser import HTMLParser

import manual
import pytest
from helpers import call, read_rows
from PIL import Image
from talker import OPENING, flags, talker  # noqa: F401

from extras import pairs
from extras.audit.__main__ import main as audit
from vlmkit import outputs
from vlmkit.errors import InputError

# ruff: noqa: F811


def next_commands(printed):
    lines = re.findall(r"(?m)^(?:next|then)[\w, ]*: (.*)", printed)
    commands = []
    for line in lines:
        script, *words = [word for word in shlex.split(line)[1:] if word != "-m"]
        commands.append([script.removesuffix(".py"), *words])
    return commands


def test_the_printed_commands_lead_from_photos_to_a_model_without_the_cat(
    flags, clip, tmp_path, capsys
):
    out = tmp_path / "pairs.jsonl"
    call(pairs.main, out=out, **flags)
    assert not outputs.work_folder(out).exists()
    rows = read_rows(out)
    assert len(rows) >= 4
    for row in rows:
        assert row["rejected"] == f"{OPENING} There is a cat."
        assert row["chosen"] in (f"{OPENING} There is a dog.", f"{OPENING} There is a bus.")
        assert row["unfinished"] is True and row["doubted"] == ["cat"]

    score, train, check = next_commands(capsys.readouterr().out)
    manual.run(*score, "--clip", clip)
    assert next_commands(capsys.readouterr().out) == [train]
    manual.run(*train, "--epochs", "10", "--lr", "3e-4")
    (plain_check,) = next_commands(capsys.readouterr().out)
    assert plain_check[:5] == check[:5] and plain_check[-2:] == check[-2:]
    manual.run(*[str(flags["images"]) if word == "OTHER_PHOTOS" else word for word in check])
    printed = capsys.readouterr().out
    table = [line.split() for line in printed.splitlines() if line.startswith(("base", "adapter"))]
    assert table[-2:] == [
        ["base", "5", "0", "5", "100.0%", "6.0"],
        ["adapter", "5", "5", "0", "0.0%", "6.0"],
    ]

    # A further round samples from the adapter, which leaves nothing to doubt.
    (again,) = next_commands(printed)
    again = [str(flags["images"]) if word == "TRAINING_PHOTOS" else word for word in again]
    with pytest.raises(InputError, match="doubts none"):
        manual.run(*again, "--temperature", "0.01")


@pytest.mark.parametrize(
    "change, message",
    [
        ({"max_new_tokens": 2}, "no description has a whole sentence"),
        ({"objects": "giraffe"}, r"none of \d+ sentences names an object"),
        ({"objects": "dog"}, r"doubts none of the \d+ sentences with objects; add photos"),
        ({"samples": 1}, r"no confirmed sentence can stand in for any of the \d+ doubtful"),
    ],
)
def test_no_pairs_and_why(flags, tmp_path, change, message):
    if "objects" in change:
        flags["objects"].write_text(change["objects"])
    with pytest.raises(InputError, match=f"no pairs: .*{message}"):
        call(pairs.main, out=tmp_path / "pairs.jsonl", **change | flags)
    assert not (tmp_path / "pairs.jsonl").exists()


def test_a_rerun_keeps_the_work_but_not_that_on_a_changed_photo(flags, tmp_path, capsys):
    out, fresh = tmp_path / "pairs.jsonl", tmp_path / "fresh.jsonl"
    with pytest.raises(InputError, match="doubts none.*kept in"):
        call(pairs.main, out=out, doubt_below=-1000, **flags)
    Image.open(flags["images"] / "0.png").resize((65, 48)).save(flags["images"] / "0.png")
    call(pairs.main, out=out, **flags)
    assert "; 32 were done already" in capsys.readouterr().out
    call(pairs.main, out=fresh, **flags)
    assert read_rows(out) == read_rows(fresh)


def test_another_verifier_gives_the_verdicts(flags, models, tmp_path):
    beliefs = []
    for name, change in {
        "own": {},
        "other": {"verifier": models("smolvlm")},
    }.items():
        call(audit, out=tmp_path / name, **flags | change)
        record = read_rows(tmp_path / name / "descriptions.jsonl")[0]
        assert record["text"] == f"{OPENING} There is a cat."
        beliefs.append(record["objects"]["cat"]["belief"])
    assert beliefs[0] < 0 and abs(beliefs[0] - beliefs[1]) > 0.1


@pytest.mark.parametrize("main", [pairs.main, audit])
def test_bad_input_is_refused_before_a_model_is_loaded(main, flags, tmp_path, capsys):
    flags |= {"model": tmp_path, "out": tmp_path / "out"}  # that model would fail to load
    with pytest.raises(InputError, match="cannot load --verifier"):
        call(main, verifier=flags["images"], **flags)
    with pytest.raises(SystemExit):
        call(main, doubt_below=2, confirm_above=1, **flags)
    assert "must not be above" in capsys.readouterr().err

    (flags["images"] / "text.jpg").write_text("no photo")
    (flags["images"] / "cut.png").write_bytes((flags["images"] / "0.png").read_bytes()[:200])
    with pytest.raises(InputError, match="(?s)2 photo.*cut.png.*text.jpg: it is none of"):
        call(main, **flags)
    assert not flags["out"].exists()


def test_neither_command_replaces_what_is_not_its_own(flags, tmp_path):
    with pytest.raises(InputError, match="not one that is read"):
        call(pairs.main, out=flags["objects"], overwrite=True, **flags)
    (tmp_path / "index.html").write_text("my site")
    with pytest.raises(InputError, match="index.html exists"):
        call(pairs.main, out=tmp_path / "index.html", **flags)
    with pytest.raises(InputError, match="index.html is in the way"):
        call(audit, out=tmp_path, overwrite=True, **flags)

    call(audit, out=tmp_path / "audit", **flags)
    with pytest.raises(InputError, match="holds another run .prompt was"):
        call(audit, out=tmp_path / "audit", prompt="What is here?", **flags)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_holds_its_photos_and_keeps_text_as_text(flags, tmp_path):
    name = """<i class='x'>"é&amp;.png"""
    (flags["images"] / "0.png").rename(flags["images"] / name)
    flags["objects"].write_text('cat\nsofa <u> "x", room\n')
    call(audit, out=tmp_path / "audit", **flags)

    page = Page(tmp_path / "audit/index.html")
    assert name in page.text and page.text.count(f"{OPENING} There is a cat.") == 5
    assert not {tag for tag, _ in page.tags} & {"b", "i", "u", "script", "link"}
    marks = [found for tag, found in page.tags if tag == "span" and "title" in found]
    assert [mark["title"].partition(":")[0] for mark in marks] == ['sofa <u> "x"', "cat"] * 5
    assert {mark["class"] for mark in marks[1::2]} == {"doubted"}

    photos = [found for tag, found in page.tags if tag == "img"]
    assert len(photos) == 5 and photos[-1]["alt"] == name
    content = base64.b64decode(photos[-1]["src"].removeprefix("data:image/jpeg;base64,"))
    assert Image.open(io.BytesIO(content)).size == (64, 48)
