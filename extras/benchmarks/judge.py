"""A judge behind any OpenAI-compatible endpoint. Its replies are stored by request, so none is paid for twice.

replies = complete([{"model": ..., "messages": [...]}], Path("store"), connect(url, key_env))
texts = [reply_text(reply) for reply in replies]
"""

import ast
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any
from unittest import mock

from tqdm import tqdm

import score
from score import InputError


def connect(url: str, key_env: str | None = None) -> Any:
    """The official client for `url`. It sends the key in the environment variable `key_env`, and no other."""
    try:
        import openai
    except ImportError as error:
        raise InputError("a judge needs the official client: pip install openai") from error
    if not url.startswith(("http://", "https://")):
        raise InputError(f"the judge's URL must start with http:// or https://, unlike {url}")
    if key_env is not None and not os.environ.get(key_env):
        # The message leaves the name out, since a user may have given the key itself.
        raise InputError("the judge's key is given by the name of an environment variable, and that one is not set")
    key = os.environ[key_env] if key_env else "none"
    # The client would take keys, account ids and extra headers from OPENAI_* and send them to whatever the URL names.
    others = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
    with mock.patch.dict(os.environ, others, clear=True):
        return openai.OpenAI(base_url=url, api_key=key, max_retries=5)


def reply_text(reply: Any, where: str = "the judge's reply") -> str:
    """The text of a chat completion; that of a refusal is empty."""
    match reply:
        case {"choices": [{"message": {"content": str() | None as text}}, *_]}:
            return text or ""
    raise InputError(f"{where} is not a chat completion: {reply!r:.80}")


def stored_replies(store: Path) -> dict[str, dict]:
    """A request's fingerprint -> {"request": ..., "reply": ...}."""
    return score.read_journal(store)


def complete(requests: list[dict], store: Path, client: Any = None, threads: int = 4) -> list[dict]:
    """A chat completion for each request. What the folder `store` lacks is asked of `client`, and stored at once."""
    known = stored_replies(store)
    missing = {key: request for request in requests if (key := score.fingerprint(request)) not in known}
    if missing and client is None:
        raise InputError(f"{store} has no reply to {len(missing)} of {len(requests)} requests, and no judge is named")
    if missing:
        send(missing, store, client, threads)
        known = stored_replies(store)
    return [known[score.fingerprint(request)]["reply"] for request in requests]


def send(requests: dict[str, dict], store: Path, client: Any, threads: int) -> None:
    import openai

    def ask(key: str) -> None:
        completion = client.chat.completions.create(**requests[key])
        reply = completion.model_dump(mode="json", warnings=False) if hasattr(completion, "model_dump") else completion
        reply_text(reply)  # an error page with status 200 must not be stored as a reply
        with lock:
            print(json.dumps({key: {"request": requests[key], "reply": reply}}), file=journal, flush=True)

    store.mkdir(parents=True, exist_ok=True)
    lock, pool = threading.Lock(), ThreadPoolExecutor(threads)
    with open(store / f"journal-{time.time_ns()}-{os.getpid()}.jsonl", "w", encoding="utf-8") as journal:
        try:
            for job in tqdm(as_completed([pool.submit(ask, key) for key in requests]), total=len(requests)):
                job.result()
        except (openai.OpenAIError, json.JSONDecodeError) as error:
            cause = f"{error} {getattr(error, 'body', None) or error.__cause__ or ''}"
            raise InputError(f"the judge failed: {cause:.500}\nIts replies so far are in {store}; run again") from error
        finally:
            pool.shutdown(cancel_futures=True)  # waits for the requests under way, which are paid for already


def read_constant(path: Path, name: str) -> str:
    """The string that a scorer's source assigns to `name`. The source is parsed, never run."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not Python source: {error}") from error
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id=target)], value=ast.Constant(value=str(text))) if target == name:
                return text
    raise InputError(f"{path} assigns no plain string to `{name}`")
