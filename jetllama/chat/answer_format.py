"""What a conversation's answer may hold: reasoning, then text or a schema's value, or tool calls."""

from jetllama.api.request import AnswerFormat, ReasoningState
from jetllama.chat.conversation import Conversation
from jetllama.chat.profile import TemplateProfile
from jetllama.chat.templates import RenderedChat
from jetllama.grammar.lark import ANYTHING
from jetllama.grammar.spec import GrammarSpec
from jetllama.tokenization.markers import END_THINK, THINK

_END_THINK = END_THINK.replace("/", r"\/")


def _reasoning_state(
    profile: TemplateProfile, conversation: Conversation, prompt: str
) -> ReasoningState:
    if not profile.reasons:
        return ReasoningState.OVER
    if conversation.continue_final_message:
        begun = conversation[-1]["content"].rpartition(END_THINK)[2]
        return ReasoningState.UNDER_WAY if THINK in begun else ReasoningState.OVER
    if prompt.rstrip().endswith(THINK):
        return ReasoningState.UNDER_WAY
    return ReasoningState.OVER if prompt.rstrip().endswith(END_THINK) else ReasoningState.MAY_BEGIN


def _reasoning_rules(reasoning: ReasoningState) -> list[str]:
    """Lark for `start`, which ends with `body`, and for `TEXT`: any text that is not reasoning."""
    any_text = f"TEXT: /{ANYTHING}/"
    if reasoning is ReasoningState.OVER:
        return ["start: body", any_text]
    after = r"thought /\n{1,2}/? body"
    if reasoning is ReasoningState.UNDER_WAY:
        return [f"start: {after}", f"thought[lazy]: /{ANYTHING}{_END_THINK}/", any_text]
    return [
        f"start: body | {after}",
        f"thought[lazy]: /{THINK}{ANYTHING}{_END_THINK}/",
        rf"{any_text} & ~/\s*{THINK}{ANYTHING}/",
    ]


def grammar_and_format(
    chat: RenderedChat, conversation: Conversation, answer: GrammarSpec | None
) -> tuple[GrammarSpec | None, AnswerFormat | None]:
    """What the answer must follow, and how it is parsed. `answer` is the caller's schema or regex."""
    profile = chat.profile
    reasoning = _reasoning_state(profile, conversation, chat.text)
    tools = conversation.tools
    if not tools.allowed:
        if reasoning is ReasoningState.OVER:
            return answer, None
        rules = "\n".join([*_reasoning_rules(reasoning), "body: answer"])
        return answer and answer._replace(rules=rules), AnswerFormat(reasoning)

    form = profile.tool_format
    if tools.required:
        body = "only_calls"
        answer = None
    else:
        body = "answer | only_calls" if answer else "text_or_calls"
    calls = form.rules(tools, beside_schema=answer is not None)
    rules = "\n".join([*_reasoning_rules(reasoning), f"body: {body}", *calls])
    grammar = (answer or GrammarSpec())._replace(
        rules=rules, tools=tools.allowed, argument_syntax=form.argument_syntax
    )
    trigger = form.trigger(tools, beside_schema=answer is not None)
    return grammar, AnswerFormat(reasoning, trigger, form.name)
