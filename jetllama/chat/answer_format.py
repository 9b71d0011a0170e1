"""What a conversation's answer may hold: reasoning, then text or a schema's value, or tool calls."""

from jetllama.api.request import AnswerFormat, ReasoningState
from jetllama.chat.conversation import Conversation
from jetllama.chat.reasoning_formats import REASONING_FORMATS, Body
from jetllama.chat.templates import RenderedChat
from jetllama.grammar.spec import GrammarSpec


def _format_without_calls(chat: RenderedChat, conversation: Conversation) -> AnswerFormat:
    form = chat.profile.reasoning_format
    if form is None:
        return AnswerFormat()
    if conversation.continue_final_message:
        state = form.state_within(conversation[-1]["content"])
    else:
        state = form.state_after(chat.text)
    return AnswerFormat(state, reasoning_format=form.name)


def grammar_and_format(
    chat: RenderedChat, conversation: Conversation, answer: GrammarSpec | None
) -> tuple[GrammarSpec | None, AnswerFormat | None]:
    """What the answer must follow, and how it is parsed. `answer` is the caller's schema or regex."""
    tools = conversation.tools
    if tools.required:
        answer = None
    has_schema = answer is not None
    parsed = _format_without_calls(chat, conversation)._replace(follows_schema=has_schema)
    reasoning = REASONING_FORMATS[parsed.reasoning_format]
    if not tools.allowed:
        if parsed.reasoning is ReasoningState.OVER and (has_schema or not reasoning.may_resume):
            return answer, None
        rules = reasoning.rules(parsed.reasoning, ["answer"])
        return answer and answer._replace(rules="\n".join(rules)), parsed

    without_schema: Body = "only_calls" if tools.required else "text_or_calls"
    bodies: list[Body] = ["answer", "only_calls"] if has_schema else [without_schema]
    form = chat.profile.tool_format
    rules = reasoning.rules(parsed.reasoning, bodies) + form.rules(tools, beside_schema=has_schema)
    grammar = (answer or GrammarSpec())._replace(
        rules="\n".join(rules), tools=tools.allowed, argument_syntax=form.argument_syntax
    )
    trigger = form.trigger(tools, beside_schema=has_schema)
    return grammar, parsed._replace(call_trigger=trigger, tool_format=form.name)
