"""A judge behind any OpenAI-compatible endpoint.

    replies = complete([{"model": ..., "messages": [...]}], Path("store"), connect(url, key_env))
    texts = [reply_text(reply) for reply in replies]

Replies are stored by their request, so none is paid for twice. An empty or cut one is asked again.
"""

import importlib.util
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tqdm import tqdm
lazy import openai

from vlmkit import files, journal
from vlmkit.errors import InputError
from vlmkit.identity import fingerprint
from vlmkit.word_rules import is_only_reasoning

TRIES = 3  # for each request in one run
# The official requests have these, and reasoning models reject them. `max_completion_tokens` is
# no stand-in for `max_tokens`: the reasoning would use up a limit that was meant for the reply.
OPTIONAL_PARAMETERS = ("max_tokens", "temperature")


def connect(url: str, key_env: str | None = None) -> openai.OpenAI:
    """The official client. It sends the key in the environment variable `key_env`, and no other."""
    if importlib.util.find_spec("openai") is None:
        raise InputError("a judge needs the official client: pip install openai")
    if not url.startswith(("http://", "https://")):
        raise InputError(f"the judge's URL must start with http:// or https://, unlike {url}")
    key = "none" if key_env is None else os.environ.get(key_env)
    if not key:  # the message leaves the name out, since a user may have given the key itself
        how = "the judge's key is given by the name of an environment variable"
        raise InputError(f"{how}, and that one is not set")

    # The client would take keys, account ids and headers from OPENAI_*, and send them to any URL.
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        return openai.OpenAI(base_url=url, api_key=key, max_retries=5)
    finally:
        os.environ.update(hidden)


def reply_text(reply: object, where: str = "the judge's reply") -> str:
    """The text of a chat completion. That of a refusal, or of one that was cut off, is empty."""
    match reply:
        case {"choices": [{"finish_reason": "length" | "content_filter"}, *_]}:
            return ""
        case {"choices": [{"message": {"content": str() | None as text}}, *_]}:
            return text or ""
    raise InputError(f"{where} is not a chat completion: {reply!r:.80}")


def is_usable(text: str) -> bool:
    return bool(text.strip()) and not is_only_reasoning(text)


def stored_replies(store: Path) -> dict[str, dict]:
    """A request's fingerprint -> {"request": ..., "reply": ...}, a usable one if there is any."""
    stored: dict[str, dict] = {}
    for path in sorted(store.glob("journal-*.jsonl")):
        for key, entry in journal.read([path]).items():
            if key not in stored or is_usable(reply_text(entry["reply"], str(path))):
                stored[key] = entry
    return stored


def complete(
    requests: list[dict], store: Path, client: openai.OpenAI | None = None, threads: int = 4
) -> list[dict]:
    """A chat completion for each request. What the folder `store` lacks is asked of `client`."""
    stored = stored_replies(store)
    keys = list(map(fingerprint, requests))
    if client:
        wanted = {}
        for key, request in zip(keys, requests):
            if key not in stored or not is_usable(reply_text(stored[key]["reply"])):
                wanted[key] = request
        if wanted:
            send(wanted, store, client, threads)
            stored = stored_replies(store)

    missing = sum(key not in stored for key in keys)
    if missing:
        cause = f"has no reply to {missing} of {len(requests)} requests"
        raise InputError(f"{store} {cause}, and no judge is named")
    return [stored[key]["reply"] for key in keys]


def send(requests: dict[str, dict], store: Path, client: openai.OpenAI, threads: int) -> None:
    """Each reply is stored as it comes, under the request as the caller made it."""
    store.mkdir(parents=True, exist_ok=True)
    path = store / f"journal-{time.time_ns()}-{os.getpid()}.jsonl"
    lock = threading.Lock()
    rejected: set[str] = set()

    def ask_and_store(key: str) -> None:
        reply = ask(client, requests[key], rejected)
        with lock:
            files.append_line(path, {key: {"request": requests[key], "reply": reply}})

    pool = ThreadPoolExecutor(threads)
    try:
        jobs = [pool.submit(ask_and_store, key) for key in requests]
        for job in tqdm(as_completed(jobs), "judging", total=len(jobs)):
            job.result()
    except (openai.OpenAIError, json.JSONDecodeError) as error:
        cause = f"{error} {getattr(error, 'body', None) or error.__cause__ or ''}"
        advice = f"Its replies so far are in {store}; run again"
        raise InputError(f"the judge failed: {cause:.500}\n{advice}") from error
    finally:
        pool.shutdown(cancel_futures=True)  # waits for the requests under way: they are paid for
    if rejected:
        print(f"The judge rejects {' and '.join(sorted(rejected))}, so it was asked without.")


def ask(client: openai.OpenAI, request: dict, rejected: set[str]) -> dict:
    """The first usable reply, or else the last one."""
    for _ in range(TRIES):
        reply = post(client, request, rejected)
        if is_usable(reply_text(reply)):  # an error page with status 200 raises here
            break
        # A judge that reasons first may have spent the limit on that.
        request = {name: value for name, value in request.items() if name != "max_tokens"}
    return reply


def post(client: openai.OpenAI, request: dict, rejected: set[str]) -> dict:
    """`rejected` collects the optional parameters that this judge does not take."""
    while True:
        body = {name: value for name, value in request.items() if name not in rejected}
        try:
            completion = client.chat.completions.create(**body)
        except openai.BadRequestError as error:
            named = [name for name in OPTIONAL_PARAMETERS if name in body and name in str(error)]
            if not named:
                raise
            rejected.update(named)
            continue
        if isinstance(completion, openai.BaseModel):
            return completion.model_dump(mode="json", warnings=False)
        return completion  # any other JSON, which `reply_text` names
