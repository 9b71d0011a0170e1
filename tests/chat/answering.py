"""Puts a scripted answer through a request's grammar and its parser."""

from functools import cache

from jetllama import Completion, Delta, SamplingParams
from jetllama.chat.conversation import Conversation
from jetllama.grammar.compiler import Grammars
from jetllama.grammar.constraint import allows
from jetllama.scheduler.output_processor import OutputProcessor
from jetllama.scheduler.request_state import RequestState
from tests.checkpoints import admit

_grammars_of = cache(Grammars)


def state_of(request, tokenizer):
    grammar = request.grammar and _grammars_of(tokenizer).compile(request.grammar)
    return RequestState(request, lambda *_: None, grammar=grammar)


def new_constraint(request, tokenizer):
    return state_of(request, tokenizer).grammar.new_constraint()


def chat_request(processor, messages, params=None, **options):
    """Its grammar is compiled too, so that a fault in that is raised here."""
    conversation = Conversation.of(messages, **options)
    request = admit(processor, conversation, params or SamplingParams(max_tokens=None))
    state_of(request, processor.tokenizer)
    return request


def read(request, tokenizer, pieces):
    """The whole answer, from text that is parsed a piece at a time."""
    (parser,) = state_of(request, tokenizer).parsers
    whole = Completion()
    for piece, last in [*((piece, False) for piece in pieces), ("", True)]:
        reasoning, text, calls = parser.push(piece, last=last)
        whole.add(Delta(0, (), text, reasoning_content=reasoning, tool_calls=calls))
    whole.finish_reason = "tool_calls" if parser.made_calls else "stop"
    return whole


def read_tokens(request, tokenizer, tokens):
    """The whole answer, as the engine makes it of these tokens and then a stop token."""
    processor, whole = OutputProcessor(state_of(request, tokenizer), 0, tokenizer), Completion()
    for token in [*tokens, min(tokenizer.stop_ids)]:
        if whole.finish_reason is None:
            whole.add(processor.push([token]))
    return whole


def is_allowed(request, tokenizer, text):
    constraint = new_constraint(request, tokenizer)
    tokens = tokenizer.encode_with_specials(text)
    for count, token in enumerate(tokens, 1):
        if not allows(constraint.mask, token):
            return False
        if constraint.advance(token):
            return count == len(tokens)
    return allows(constraint.mask, tokenizer.specials["<|eot_id|>"])
