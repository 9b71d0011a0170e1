"""What a conversation's answer may hold: reasoning, then text or a schema's value, or tool calls."""

from typing import NamedTuple

from jetllama.chat.conversation import Conversation
from jetllama.chat.profile import TemplateProfile
from jetllama.grammar.lark import ANYTHING
from jetllama.grammar.spec import GrammarSpec
from jetllama.tokenization.framing import AnswerFormat, ReasoningState
from jetllama.tokenization.markers import END_THINK, THINK

_END_THINK = END_THINK.replace("/", r"\/")


class Expectations(NamedTuple):
    """A `Request`'s fields of the same names."""

    grammar: GrammarSpec | None
    framing: AnswerFormat | None = None


def _thinking(profile: TemplateProfile, conversation: Conversation, prompt: str) -> ReasoningState:
    if not profile.reasons:
        return ReasoningState.OVER
    if conversation.continue_final_message:
        begun = conversation[-1]["content"].rpartition(END_THINK)[2]
        return ReasoningState.UNDER_WAY if THINK in begun else ReasoningState.OVER
    if prompt.rstrip().endswith(THINK):
        return ReasoningState.UNDER_WAY
    return ReasoningState.OVER if prompt.rstrip().endswith(END_THINK) else ReasoningState.MAY_BEGIN


def _reasoning_rules(thinking: ReasoningState) -> list[str]:
    """`start`, which ends with `body`; and `TEXT`, which is any that is not reasoning."""
    any_text = f"TEXT: /{ANYTHING}/"
    if thinking is ReasoningState.OVER:
        return ["start: body", any_text]
    after = r"thought /\n{1,2}/? body"
    if thinking is ReasoningState.UNDER_WAY:
        return [f"start: {after}", f"thought[lazy]: /{ANYTHING}{_END_THINK}/", any_text]
    return [
        f"start: body | {after}",
        f"thought[lazy]: /{THINK}{ANYTHING}{_END_THINK}/",
        rf"{any_text} & ~/\s*{THINK}{ANYTHING}/",
    ]


def expect(
    profile: TemplateProfile, conversation: Conversation, prompt: str, answer: GrammarSpec | None
) -> Expectations:
    """`prompt` is the rendered conversation, and `answer` is the request's own schema or regex."""
    thinking = _thinking(profile, conversation, prompt)
    tools = conversation.tools
    if not tools.allowed:
        if thinking is ReasoningState.OVER:
            return Expectations(answer)
        rules = "\n".join([*_reasoning_rules(thinking), "body: answer"])
        return Expectations(answer and answer._replace(rules=rules), AnswerFormat(thinking))

    form = profile.tool_format
    if tools.required:
        body = "only_calls"
        answer = None
    else:
        body = "answer | only_calls" if answer else "text_or_calls"
    calls = form.rules(tools, beside_schema=answer is not None)
    rules = "\n".join([*_reasoning_rules(thinking), f"body: {body}", *calls])
    grammar = (answer or GrammarSpec())._replace(
        rules=rules, tools=tools.allowed, argument_syntax=form.argument_syntax
    )
    trigger = form.trigger(tools, beside_schema=answer is not None)
    return Expectations(grammar, AnswerFormat(thinking, trigger, form.name))
