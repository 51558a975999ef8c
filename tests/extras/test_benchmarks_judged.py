"""MMHal-Bench and LLaVA-Bench: published replies, and a judge of our own on loopback."""

import os
import sys

import pytest
from downloads import (
    evaluate,
    forbid_models,
    judge_server,
    official,
    shuffled,
    summed_counts,
    write_llava_bench,
    write_mmhal,
)
from helpers import read_json, read_rows, write_json, write_rows

from extras.benchmarks import llava_bench, mmhal
from extras.common import judge
from extras.common.metrics import all_metrics
from vlmkit.errors import InputError
from vlmkit.identity import fingerprint


@pytest.fixture
def server():
    with judge_server() as state:
        yield state


@pytest.fixture
def flags(pairs, tmp_path):
    """MMHal-Bench, with three answers to score."""
    texts = ["{} {0} {template}", "Two.", "A hat."]
    answers = write_json(
        tmp_path / "given.json",
        [{"image_id": f"id{i}", "model_answer": a} for i, a in enumerate(texts)],
    )
    return {
        "benchmark": "mmhal",
        "out": tmp_path / "out",
        "data": write_mmhal(tmp_path / "data", pairs),
        "answers": answers,
    }


# ---- Published replies ----


@pytest.mark.parametrize("with_answers", [True, False])
def test_mmhal_equals_the_official_summary(with_answers, shared, tmp_path):
    data, name = shared / "benchmarks/mmhal", "mmhal/judge_replies_blip2_gpt-4o.json"
    answers = {"answers": data / "responses_blip2.json"} if with_answers else {}
    metrics = evaluate("mmhal", tmp_path, data=data, replies=data.parent / name, **answers)
    expected = official(data.parent, "mmhal", name)
    types = [row["question_type"] for row in read_json(data / "response_template.json")[:8]]
    ours = [f"{metrics[key]:.2f}" for key in ("score", "hallucination_rate")]
    ours.append(",".join(str(round(metrics["types"][kind], 2)) for kind in types))
    assert ours == [line.partition(": ")[2] for line in expected["printed"]]
    ratings = [
        mmhal.rating(judge.reply_text(row)) or 0
        for row in read_json(tmp_path / "judge-replies.json")
    ]
    assert ("".join(map(str, ratings)), metrics["unparsed"]) == (
        expected["ratings"],
        expected["unparsed_replies"],
    )
    assert (
        (metrics["answer_words"] is not None)
        == (tmp_path / "answers.json").exists()
        == with_answers
    )


@pytest.mark.parametrize("run", [1, 2, 3])
def test_llava_bench_equals_the_official_summary(run, shared, tmp_path):
    data, name = (
        shared / "benchmarks/llava_bench",
        f"llava_bench/reviews_llava-v1.5-7b_run{run}.jsonl",
    )
    metrics = evaluate(
        "llava-bench", tmp_path / "out", data=data, replies=shuffled(data.parent / name, tmp_path)
    )
    for group, expected in official(data.parent, "llava_bench", name).items():
        ours = metrics if group == "all" else metrics[group.removeprefix("llava_bench_")]
        assert [ours[key] for key in ("score", "reference", "model")] == expected


def test_llava_bench_sends_the_official_request(shared, server, tmp_path):
    data = shared / "benchmarks/llava_bench"
    flags = server.flags | {"judge_model": "gpt-4-0314", "judge_threads": 1}
    evaluate(
        "llava-bench", tmp_path, data=data, answers=data / "answers_llava-v1.5-7b.jsonl", **flags
    )
    assert (len(server.requests), server.requests[0]) == (
        60,
        read_json(data / "judge_request_question0.json"),
    )


def test_parser_cases(shared):
    cases = read_json(shared / "benchmarks/parser_cases.json")
    assert [[text, mmhal.rating(text) or 0] for text, _ in cases["mmhal_judge_reply"]] == cases[
        "mmhal_judge_reply"
    ]
    cases = cases["llava_bench_judge_reply"]
    assert [[text, list(llava_bench.two_scores(text))] for text, _ in cases] == cases


# ---- A judge on loopback ----


@pytest.mark.parametrize(
    "name, lay_out, files, expected",
    [
        ("mmhal", write_mmhal, ("answers.json", "judge-replies.json"), 4),
        ("llava-bench", write_llava_bench, ("answers.jsonl", "judge-reviews.jsonl"), 75),
    ],
)
def test_from_photos_to_a_score(
    name, lay_out, files, expected, models, pairs, server, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    data, out = lay_out(tmp_path / "data", pairs), tmp_path / "out"
    flags = {"data": data, "model": models("llava15"), "max_new_tokens": 5}
    assert (evaluate(name, out, **flags)["unjudged"], server.requests) == (3, [])
    assert "score" not in all_metrics(name, summed_counts(out))
    metrics = evaluate(name, out, **flags | server.flags)
    assert all_metrics(name, summed_counts(out))["score"] == expected
    assert (metrics["score"], metrics["judge"], len(server.requests)) == (expected, "referee", 3)
    assert (
        evaluate(
            name, tmp_path / "again", data=data, answers=out / files[0], replies=out / files[1]
        )
        == metrics
    )


def test_answers_stay_text_and_no_reply_is_paid_for_twice(flags, server, tmp_path):
    server.reply = lambda request: {"Q0?": "Rating: 5", "Q1?": "Hard to say.", "Q2?": "Rating: 2"}[
        str(request).split("|")[1]
    ]
    with pytest.raises(InputError, match="no replies to score; name a judge"):
        evaluate(**flags)
    metrics = evaluate(**flags | server.flags)
    assert metrics["types"] == {"attribute": 3.5, "counting": 0}
    assert (metrics["hallucination_rate"], metrics["unparsed"]) == (2 / 3, 1)
    message = {"role": "user", "content": "Rate {it}:\nDog, Hat|Q0?|G|{} {0} {template}"}
    assert {"model": "referee", "messages": [message], "temperature": 0} in server.requests
    assert evaluate(**flags) == evaluate(**flags | server.flags, overwrite=True) == metrics
    assert len(server.requests) == 3

    write_json(
        flags["answers"],
        [*read_json(flags["answers"])[:2], {"image_id": "id2", "model_answer": "A cap."}],
    )
    other = flags | {"out": tmp_path / "other", "judge_store": flags["out"] / "judge"}
    with pytest.raises(InputError, match="no reply to 1 of 3"):
        evaluate(**other)
    evaluate(**other | server.flags)
    assert len(server.requests) == 4
    evaluate(**other | server.flags | {"judge_model": "second"})
    with pytest.raises(InputError, match="replies from referee and second"):
        evaluate(**other)


@pytest.mark.parametrize(
    "failure, message", [((400, {"error": "no credit"}), "no credit"), ((200, "hi"), "not a chat")]
)
def test_replies_outlive_a_failure(failure, message, flags, server):
    server.reply = lambda request: failure if "Q2?" in str(request) else "Rating: 3"
    with pytest.raises(InputError, match=message):
        evaluate(**flags | server.flags, judge_threads=1)
    server.reply = lambda request: "Rating: 6"
    assert (evaluate(**flags | server.flags)["score"], len(server.requests)) == (4, 4)


def test_only_a_named_key_is_sent_and_none_is_stored(flags, server, monkeypatch):
    for name in "API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID":
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer private\napi-key: private")
    evaluate(**flags | server.flags)
    assert len(server.headers) == 3 and "private" not in str(server.headers)
    evaluate(**flags | server.flags | {"judge_model": "second"}, judge_key_env="OPENAI_API_KEY")
    assert os.environ["OPENAI_ORG_ID"] == "private"
    assert "Bearer private" in server.headers[-1].values()
    assert not any(
        "private" in path.read_text().replace(str(flags["out"].parent), "")
        for path in flags["out"].rglob("*.*")
    )


@pytest.mark.parametrize(
    "source, extra, message",
    [
        ("template = open('x').read()", {}, "assigns no plain string to `template`"),
        ("template = '{0.__class__}{}{}{}'", {}, "expected four"),
        ("template = '", {}, "not Python source"),
        ("", {"judge_prompt": "absent.py"}, "absent.py is missing"),
        ("", {"judge_key_env": "A_VARIABLE_THAT_IS_NOT_SET"}, "is not set"),
        ("", {"judge_url": "127.0.0.1"}, "must start with http"),
    ],
)
def test_a_bad_judge_is_refused_before_a_model_is_loaded(
    source, extra, message, flags, server, monkeypatch
):
    forbid_models(monkeypatch)
    (flags["data"] / "eval_gpt4.py").write_text(source)
    with pytest.raises(InputError, match=message):
        evaluate("mmhal", flags["out"], data=flags["data"], **server.flags | extra)
    assert server.requests == []


def test_partial_replies_are_refused_unless_they_have_ids_and_a_subset_is_asked_for(
    flags, pairs, tmp_path
):
    replies = write_json(
        tmp_path / "replies.json", [{"choices": [{"message": {"content": "Rating: 3"}}]}] * 2
    )
    with pytest.raises(InputError, match="2 replies for 3 questions"):
        evaluate(**flags, replies=replies, subset=True)
    reviews = write_rows(
        tmp_path / "r.jsonl",
        [{"question_id": 2, "content": "9 6"}, {"question_id": 0, "content": "?"}],
    )
    given = {"data": write_llava_bench(tmp_path / "llava", pairs), "replies": reviews}
    with pytest.raises(InputError, match="1 missing ids .*: 1"):
        evaluate("llava-bench", tmp_path / "part", **given)
    metrics = evaluate("llava-bench", tmp_path / "part", subset=True, **given)
    assert (metrics["score"], metrics["unparsed"], metrics["subset"]) == (
        62.5,
        1,
        True,
    )  # (6 - 1) / (9 - 1)
    assert [row["tuple"] for row in read_rows(tmp_path / "part/judge-reviews.jsonl")] == [
        [-1, -1],
        [9, 6],
    ]


# ---- A score is a measurement ----


def completion(content, finish_reason="stop"):
    return 200, {"choices": [{"finish_reason": finish_reason, "message": {"content": content}}]}


NO_REPLIES = [
    completion(""),
    completion(None),
    completion("8 6\nRating: 4", "length"),
    completion("<think>Hm"),
]


@pytest.fixture(params=["mmhal", "llava-bench"])
def either(request, flags, pairs, tmp_path):
    """The flags of each benchmark with three answers, and its score for the server's reply."""
    if request.param == "mmhal":
        return flags, 4
    rows = [{"question_id": i, "text": "A hat."} for i in range(3)]
    data = write_llava_bench(tmp_path / "llava", pairs)
    answers = write_rows(tmp_path / "given.jsonl", rows)
    return flags | {"benchmark": "llava-bench", "data": data, "answers": answers}, 75


@pytest.mark.parametrize("no_reply", NO_REPLIES)
def test_a_judge_that_says_nothing_gives_no_score_and_is_asked_again(no_reply, either, server):
    flags, expected = either
    usable, server.reply = server.reply, lambda request: no_reply
    metrics = evaluate(**flags | server.flags)
    assert "score" not in metrics and metrics["no_score"].startswith("3 of 3")
    assert len(server.requests) == 3 * judge.TRIES
    assert evaluate(**flags) == metrics

    server.reply = usable
    assert evaluate(**flags | server.flags)["score"] == expected


def test_one_missing_reply_is_left_out(either, server):
    flags, expected = either
    usable = server.reply
    server.reply = lambda request: "" if "Q1?" in str(request) else usable(request)
    metrics = evaluate(**flags | server.flags)
    assert (metrics["score"], metrics["left_out"]) == (expected, 1)
    assert metrics.get("hallucination_rate", 0) == 0


def test_replies_that_the_rule_cannot_read_give_no_score(either, server):
    server.reply = lambda request: "Both are fine."
    metrics = evaluate(**either[0] | server.flags)
    assert "score" not in metrics and metrics["unparsed"] == 3


def test_form_comes_off_answers_and_replies(flags, server):
    texts = ["<think>secret</think>**Two**.", "<think>secret", "A hat."]
    write_json(
        flags["answers"], [{"image_id": f"id{i}", "text": text} for i, text in enumerate(texts)]
    )
    server.reply = lambda request: "<think>Rating: 1?</think>**Rating**: 5"
    metrics = evaluate(**flags | server.flags)
    assert (metrics["score"], metrics["never_given"], len(server.requests)) == (5, 1, 2)
    assert "secret" not in str(server.requests) and "|Two." in str(server.requests)
    assert [row["model_answer"] for row in read_json(flags["out"] / "answers.json")] == texts


def test_a_store_keeps_its_usable_replies_and_only_those(server, tmp_path):
    requests = [{"model": "m", "messages": [], "max_tokens": n} for n in range(1 + len(NO_REPLIES))]
    lines = []
    for request, (_, reply) in zip(requests, [completion("kept"), *NO_REPLIES]):
        lines.append({fingerprint(request): {"request": request, "reply": reply}})
    write_rows(tmp_path / "journal-1-1.jsonl", lines)
    server.reply = lambda request: "new"
    replies = judge.complete(requests, tmp_path, judge.connect(server.url))
    assert list(map(judge.reply_text, replies)) == ["kept"] + ["new"] * len(NO_REPLIES)


def test_a_reasoning_judge_is_asked_without_what_it_rejects(either, server):
    flags, expected = either
    usable = server.reply

    def reply(request):
        for name in "max_tokens", "temperature":
            if name in request:
                return 400, {
                    "error": {"message": f"Unsupported parameter: '{name}'", "param": name}
                }
        return usable(request)

    server.reply = reply
    assert evaluate(**flags | server.flags, judge_threads=1)["score"] == expected
    assert len(server.requests) == 3 + len(server.requests[0].keys() - {"model", "messages"})
    assert evaluate(**flags)["score"] == expected  # stored under the official request


def test_a_reply_that_the_limit_cut_is_asked_for_without_it(server, tmp_path):
    server.reply = lambda request: completion("8", "length") if "max_tokens" in request else "8 6"
    request = {"model": "m", "messages": [], "max_tokens": 9}
    (reply,) = judge.complete([request], tmp_path, judge.connect(server.url))
    assert judge.reply_text(reply) == "8 6"


def test_a_judge_without_its_client_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(InputError, match="pip install openai"):
        judge.connect("http://127.0.0.1/v1")
