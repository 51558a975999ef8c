"""MMHal-Bench and LLaVA-Bench: published replies, and a judge of our own on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from helpers import read_rows, write_rows
from test_benchmarks import evaluate, official, place, shuffled
from test_eval import forbid_models, read, write

from extras import compare
from extras.benchmarks import judge, llava_bench, mmhal
from score import InputError


@pytest.fixture
def server(monkeypatch):
    """It keeps each request, and answers with `reply(request)`: a text, or (status, any JSON)."""
    state = SimpleNamespace(requests=[], headers=[], reply=lambda request: "8 6\nRating: 4")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append(request)
            state.headers.append(dict(self.headers))
            reply = state.reply(request)
            status, body = reply if isinstance(reply, tuple) else (200, {"choices": [{"message": {"content": reply}}]})
            self.send_response(status if self.path == "/v1/chat/completions" else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *args):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{http.server_port}/v1"
        state.flags = {"judge_url": state.url, "judge_model": "referee"}
        yield state
        http.shutdown()


def write_mmhal(data, pairs):
    rows = []
    for i, kind in enumerate(["attribute", "counting", "attribute"]):
        place(pairs, i, data / f"images/{i}_o.jpg")
        row = {"question_type": kind, "image_id": f"id{i}", "image_src": f"https://photos.invalid/7/{i}_o.jpg"}
        rows.append(row | {"image_content": ["Dog", "Hat"], "question": f"Q{i}?", "gt_answer": "G", "model_answer": ""})
    write(data / "response_template.json", rows)
    (data / "eval_gpt4.py").write_text("raise SystemExit('never run')\ntemplate = '''Rate {{it}}:\n{}|{}|{}|{}'''\n")
    return data


def write_llava_bench(data, pairs):
    for i in 0, 1:
        place(pairs, i, data / f"images/00{i}.jpg")
    asked = [(0, "conv"), (0, "detail"), (1, "conv")]
    rows = [
        {"question_id": i, "image": f"00{n}.jpg", "text": f"Q{i}?", "category": c} for i, (n, c) in enumerate(asked)
    ]
    write_rows(data / "questions.jsonl", rows)
    write_rows(
        data / "context.jsonl", [{"image": "000.jpg", "caption": ["a", "b"]}, {"image": "001.jpg", "caption": "c"}]
    )
    write_rows(data / "answers_gpt4.jsonl", [{"question_id": i, "text": f"R{i}"} for i in (2, 1, 0)])
    write(data / "rule.json", {f"llava_bench_{c}": {"role": "Bot", "prompt": f"Rate {c}."} for _, c in asked})
    return data


@pytest.fixture
def flags(pairs, tmp_path):
    """MMHal-Bench, with three answers to score."""
    texts = ["{} {0} {template}", "Two.", "A hat."]
    answers = write(tmp_path / "given.json", [{"image_id": f"id{i}", "model_answer": a} for i, a in enumerate(texts)])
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
    types = [row["question_type"] for row in read(data / "response_template.json")[:8]]
    ours = [f"{metrics[key]:.2f}" for key in ("score", "hallucination_rate")]
    ours.append(",".join(str(round(metrics["types"][kind], 2)) for kind in types))
    assert ours == [line.partition(": ")[2] for line in expected["printed"]]
    ratings = [mmhal.rating(judge.reply_text(row)) or 0 for row in read(tmp_path / "judge-replies.json")]
    assert ("".join(map(str, ratings)), metrics["unparsed"]) == (expected["ratings"], expected["unparsed_replies"])
    assert (metrics["answer_words"] is not None) == (tmp_path / "answers.json").exists() == with_answers


@pytest.mark.parametrize("run", [1, 2, 3])
def test_llava_bench_equals_the_official_summary(run, shared, tmp_path):
    data, name = shared / "benchmarks/llava_bench", f"llava_bench/reviews_llava-v1.5-7b_run{run}.jsonl"
    metrics = evaluate("llava-bench", tmp_path / "out", data=data, replies=shuffled(data.parent / name, tmp_path))
    for group, expected in official(data.parent, "llava_bench", name).items():
        ours = metrics if group == "all" else metrics[group.removeprefix("llava_bench_")]
        assert [ours[key] for key in ("score", "reference", "model")] == expected


def test_llava_bench_sends_the_official_request(shared, server, tmp_path):
    data = shared / "benchmarks/llava_bench"
    flags = server.flags | {"judge_model": "gpt-4-0314", "judge_threads": 1}
    evaluate("llava-bench", tmp_path, data=data, answers=data / "answers_llava-v1.5-7b.jsonl", **flags)
    assert (len(server.requests), server.requests[0]) == (60, read(data / "judge_request_question0.json"))


def test_parser_cases(shared):
    cases = read(shared / "benchmarks/parser_cases.json")
    assert [[text, mmhal.rating(text) or 0] for text, _ in cases["mmhal_judge_reply"]] == cases["mmhal_judge_reply"]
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
def test_from_photos_to_a_score(name, lay_out, files, expected, models, pairs, server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    data, out = lay_out(tmp_path / "data", pairs), tmp_path / "out"
    flags = {"data": data, "model": models("llava15"), "max_new_tokens": 5}
    assert (evaluate(name, out, **flags)["unjudged"], server.requests) == (3, [])
    with pytest.raises(InputError, match="not been judged"):
        compare.compare([out])
    metrics = evaluate(name, out, **flags | server.flags)
    assert compare.compare([out], resamples=20)["runs"][str(out)]["score"]["low"] == expected
    assert (metrics["score"], metrics["judge"], len(server.requests)) == (expected, "referee", 3)
    assert evaluate(name, tmp_path / "again", data=data, answers=out / files[0], replies=out / files[1]) == metrics


def test_answers_stay_text_and_no_reply_is_paid_for_twice(flags, server, tmp_path):
    server.reply = lambda request: {"Q0?": "Rating: 5", "Q1?": None, "Q2?": "Rating: 2"}[str(request).split("|")[1]]
    with pytest.raises(InputError, match="no replies to score; name a judge"):
        evaluate(**flags)
    metrics = evaluate(**flags | server.flags)
    assert metrics["types"] == {"attribute": 3.5, "counting": 0}
    assert (metrics["hallucination_rate"], metrics["unparsed"]) == (2 / 3, 1)
    message = {"role": "user", "content": "Rate {it}:\nDog, Hat|Q0?|G|{} {0} {template}"}
    assert {"model": "referee", "messages": [message], "temperature": 0} in server.requests
    assert evaluate(**flags) == evaluate(**flags | server.flags, overwrite=True) == metrics
    assert len(server.requests) == 3

    write(flags["answers"], [*read(flags["answers"])[:2], {"image_id": "id2", "model_answer": "A cap."}])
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
    assert "Bearer private" in server.headers[-1].values()
    assert not any(
        "private" in path.read_text().replace(str(flags["out"].parent), "") for path in flags["out"].rglob("*.*")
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
def test_a_bad_judge_is_refused_before_a_model_is_loaded(source, extra, message, flags, server, monkeypatch):
    forbid_models(monkeypatch)
    (flags["data"] / "eval_gpt4.py").write_text(source)
    with pytest.raises(InputError, match=message):
        evaluate("mmhal", flags["out"], data=flags["data"], **server.flags | extra)
    assert server.requests == []


def test_partial_replies_are_refused_unless_they_have_ids_and_a_subset_is_asked_for(flags, pairs, tmp_path):
    replies = write(tmp_path / "replies.json", [{"choices": [{"message": {"content": "Rating: 3"}}]}] * 2)
    with pytest.raises(InputError, match="2 replies for 3 questions"):
        evaluate(**flags, replies=replies, subset=True)
    reviews = write_rows(
        tmp_path / "r.jsonl", [{"question_id": 2, "content": "9 6"}, {"question_id": 0, "content": "?"}]
    )
    given = {"data": write_llava_bench(tmp_path / "llava", pairs), "replies": reviews}
    with pytest.raises(InputError, match="1 missing ids .*: 1"):
        evaluate("llava-bench", tmp_path / "part", **given)
    metrics = evaluate("llava-bench", tmp_path / "part", subset=True, **given)
    assert (metrics["score"], metrics["unparsed"], metrics["subset"]) == (62.5, 1, True)  # (6 - 1) / (9 - 1)
    assert [row["tuple"] for row in read_rows(tmp_path / "part/judge-reviews.jsonl")] == [[-1, -1], [9, 6]]
