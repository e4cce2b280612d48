"""Rules that leave a thought free, end it at its budget, and then go on to the answer."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from tailrace_gateway.frontend.formats.thoughts import ThoughtForm
from tailrace_gateway.frontend.grammars.lark import Rules
from tailrace_shared.errors import RequestError

ANYTHING = "<[*]>*"


class ThoughtPlan(NamedTuple):
    """A reply that may think."""

    form: ThoughtForm
    # Where the prompt ends: before a thought may begin, inside one, or where none may come.
    state: Literal["before", "inside", "after"]
    budget: int | None = None  # in tokens


def with_thought(
    rules: Rules, plan: ThoughtPlan, stop_ids: Collection[int], *, answer: str = "", calls: str = ""
) -> str:
    """With neither `answer` nor `calls`, anything may follow the thought."""
    form = plan.form
    is_free = not (answer or calls)
    if form.has_messages and is_free:
        answer = ANYTHING
        calls = f"{rules.literal(form.commentary_head)} {ANYTHING}"
    if form.has_messages and answer:
        answer = f"{rules.literal(form.answer_head)} {answer}"
    rest = rules.add(" | ".join(filter(None, [answer, calls])) or ANYTHING)

    gap = rules.literal(form.bridge) if form.has_messages else '("\\n" | "\\n\\n")?'
    thought = f"{thought_text(rules, plan, stop_ids)} {'' if is_free and not form.bridge else gap}"
    if plan.state == "inside":
        return f"{thought} {rest}"
    thought = f"{rules.literal(form.opening)} {thought}"
    if form.has_messages or not is_free:
        return f"({thought})? {rest}"
    opening_id = rules.token_of(form.opening)
    if opening_id is None:
        raise unmarked_thought_error(form.opening)
    return f"({thought} {rest} | {any_token_but([opening_id])} {rest})?"


def text_then_calls(
    rules: Rules, plan: ThoughtPlan | None, stop_ids: Collection[int], marker_id: int, calls: str
) -> str:
    """Any text, up to the token that marks a call. From there on, only `calls`."""
    if plan and plan.form.has_messages:
        return with_thought(rules, plan, stop_ids, answer=ANYTHING, calls=calls)
    opening_id = rules.token_of(plan.form.opening) if plan else None
    text = rules.add(f"{any_token_but([marker_id, opening_id or marker_id])}*")
    rest = f"{text} ({calls})?"
    if not plan or (plan.state == "before" and opening_id is None and plan.budget is None):
        return rest
    thought = thought_text(rules, plan, stop_ids)
    if plan.state == "inside":
        return f"{thought} {rest}"
    if opening_id is None:
        raise unmarked_thought_error(plan.form.opening)
    return f"({rules.literal(plan.form.opening)} {thought})? {rest}"


def any_token_but(token_ids: Collection[int]) -> str:
    return f"<[^{','.join(map(str, sorted(set(token_ids))))}]>"


def thought_text(rules: Rules, plan: ThoughtPlan, stop_ids: Collection[int]) -> str:
    """A thought's text and its closing. The reply cannot end inside it."""
    closing = plan.form.closing
    closing_id = rules.token_of(closing)
    if plan.budget == 0:
        return rules.literal(closing)
    if closing_id is None and plan.budget is None:
        return rules.text_until(closing)
    if closing_id is None:
        raise unmarked_thought_error(closing)
    repeat = "*" if plan.budget is None else f"{{0,{plan.budget}}}"
    return f"{any_token_but([closing_id, *stop_ids])}{repeat} {rules.literal(closing)}"


def unmarked_thought_error(marker: str) -> RequestError:
    return RequestError(
        f"this model's thoughts cannot be limited, since {marker!r} is not one of its tokens",
        "thinking_token_budget",
    )
