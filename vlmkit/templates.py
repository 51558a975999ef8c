"""What a chat template puts around an answer.

The rule: prompt plus response equal the template's own rendering of that conversation. It is read
off one rendering at start-up, and a template for which it cannot hold is refused.
"""

import json
import re
from typing import NamedTuple

lazy from jinja2 import TemplateError
lazy from transformers import ProcessorMixin

from vlmkit.chat import chat_messages
from vlmkit.errors import InputError

QUESTION = "FIRSTQUESTION"
ANSWER = "THEANSWER"
FOLLOW_UP = "SECONDQUESTION"
THINK = "<think>"
END_THINK = "</think>"
OUR_ADDITION = "{# Added by DA-DPO: the prompt ends where an answer starts. #}"


class Frame(NamedTuple):
    """The text of a chat with one question."""

    prompt: str  # as it is given to `generate`
    before: str  # all that precedes the answer, once that is in the chat
    after: str


def render(processor: ProcessorMixin, *later_turns: str, as_prompt: bool = False) -> str:
    """A chat that opens with QUESTION. Assistant and user take the later turns."""
    messages = chat_messages(QUESTION)
    for role, text in zip(("assistant", "user"), later_turns):
        messages.append({"role": role, "content": [{"type": "text", "text": text}]})
    try:
        return processor.apply_chat_template(messages, add_generation_prompt=as_prompt)
    except (TemplateError, TypeError) as error:
        raise InputError(f"its chat template fails on a chat about an image: {error}") from error


def frame(processor: ProcessorMixin) -> Frame:
    before, found, after = render(processor, ANSWER).partition(ANSWER)
    if not found:
        raise InputError("its chat template leaves the answer out")
    return Frame(render(processor, as_prompt=True), before, after)


def complete_prompt(processor: ProcessorMixin) -> None:
    """Let the template's prompt run on to where an answer starts.

    A thinking model's prompt opens a <think> block, which its template closes, empty, before a
    plain answer. The change is in the template itself, so a saved processor carries it.
    """
    prompt, before, _ = frame(processor)
    if before.startswith(prompt) and before not in (prompt, prompt + " "):
        missing = json.dumps(before.removeprefix(prompt).removesuffix(" "), ensure_ascii=False)
        processor.chat_template = (
            processor.chat_template.removesuffix("\n")  # Jinja drops a template's last newline
            + OUR_ADDITION
            + "{% if add_generation_prompt and enable_thinking is not false %}"
            + ("{{ " + missing + " }}")
            + "{% endif %}"
        )


def as_published(template: str) -> str:
    """Undo `complete_prompt`."""
    published, addition, _ = template.partition(OUR_ADDITION)
    return published + "\n" if addition else template


def response_prefix(processor: ProcessorMixin) -> str:
    """A space, or nothing."""
    prompt, before, _ = frame(processor)
    if before == prompt + " ":
        return " "
    # LLaVA-OneVision's template writes "assistant \n" for a past answer, "assistant\n" for a new.
    if before.split() == prompt.split():
        return ""
    raise InputError(
        f"its chat template ends a prompt with {prompt[-60:]!r}, but starts an answer after "
        f"{before[-60:]!r}, so training would not match generation"
    )


def end_of_turn(processor: ProcessorMixin) -> int:
    """The special token after an answer. A template without one leaves it to the tokenizer."""
    tokenizer = processor.tokenizer
    after = frame(processor).after
    for token in tokenizer.encode(after, add_special_tokens=False):
        added = tokenizer.added_tokens_decoder.get(token)
        if added and added.special:
            if not after.lstrip().startswith(added.content):
                raise InputError(f"its chat template ends an answer with more text: {after!r}")
            return token
    return tokenizer.eos_token_id


def turn_markers(processor: ProcessorMixin, end: str) -> str:
    """A pattern for what opens a turn, such as "<|im_start|>user". `end` is what closes one."""

    def opener(text: str, after: str, until: str) -> str:
        between = text.partition(after)[2].partition(until)[0]
        words = between.replace(end, " ").split()
        return words[0] if words else ""

    chat = render(processor, ANSWER, FOLLOW_UP, as_prompt=True)
    user = opener(chat, ANSWER, FOLLOW_UP)
    assistant = opener(chat, QUESTION, ANSWER)

    # A plain word such as "User:" counts only where the template would put it.
    patterns = []
    for marker, at_edge in (user, r"^\s*{}"), (assistant, r"{}\s*$"):
        escaped = re.escape(marker)
        if marker[:1].isalpha():
            patterns += [at_edge.format(escaped), rf"{re.escape(end)}\s*{escaped}"]
        elif marker:
            patterns.append(escaped)
    return "|".join(patterns)


def has_empty_reasoning(processor: ProcessorMixin) -> bool:
    """Whether the prompt ends with a <think> block that a response might want to fill."""
    return bool(re.search(rf"{THINK}\s*{END_THINK}\s*$", frame(processor).prompt))


def with_reasoning(processor: ProcessorMixin, response: str) -> str:
    """The response as such a template renders it, from its <think> on."""
    _, before, after = frame(processor)
    rendered = render(processor, response)[before.rindex(THINK) :].removesuffix(after)
    if rendered.count(THINK) != 1 or rendered.count(END_THINK) != 1:
        cause = f"the model's chat template would give a response two {THINK} blocks"
        raise InputError(f"{cause}; take the reasoning out of it")
    return rendered
