"""Puts a scripted answer through a request's grammar and its reader."""

from jetllama import Delta
from jetllama.grammar.constraint import allows
from jetllama.runtime.answers import Answers, Transcript


def read(request, pieces):
    """The whole answer, from events that were made a piece at a time."""
    answers, transcript = Answers([request]), Transcript()
    for piece in pieces:
        transcript.add(answers.read([(request, Delta(0, [5], piece))]))
    transcript.add(answers.read([(request, Delta(0, [1], "", finish_reason="stop"))]))
    return transcript.completions[0]


def is_allowed(request, tokenizer, text):
    constraint = request.new_constraint()
    tokens = tokenizer.encode_marked(text)
    for count, token in enumerate(tokens, 1):
        if not allows(constraint.mask, token):
            return False
        if constraint.advance(token):
            return count == len(tokens)
    return allows(constraint.mask, tokenizer.specials["<|eot_id|>"])
