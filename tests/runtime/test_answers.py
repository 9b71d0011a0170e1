"""Deltas join into answers, and a conversation is checked once."""

import pytest

from jetllama import Delta, RequestError, SamplingParams
from jetllama.api.outputs import Completion, Prefill
from jetllama.api.request import Request
from jetllama.chat.conversation import Conversation
from jetllama.runtime.answers import Answers, Usage


def test_interleaved_deltas_join_into_answers_numbered_through_all_the_prompts():
    first = Request(prompt=[1, 2, 3], params=SamplingParams(n=2), max_tokens=2)
    second = Request(prompt=[4], params=SamplingParams(), max_tokens=0)
    answers = Answers([first, second])
    completions = answers.new_completions()
    assert answers.add(first, Prefill(cached_tokens=2)) is None
    for request, delta in [
        (second, Delta(0, (), "", finish_reason="length")),
        (first, Delta(1, (5,), "a")),
        (first, Delta(0, (9,), "", finish_reason="stop", stop_reason=9)),
        (first, Delta(1, (6,), "b", finish_reason="length")),
    ]:
        assert answers.unfinished
        numbered = answers.add(request, delta)
        completions[numbered.answer].add(numbered)
    assert not answers.unfinished
    assert completions == [
        Completion("", [9], [], "stop", stop_reason=9),
        Completion("ab", [5, 6], [], "length"),
        Completion("", [], [], "length"),
    ]
    assert answers.usage() == Usage(prompt_tokens=4, cached_tokens=2, answer_tokens=3)


@pytest.mark.parametrize(
    "messages", [[], ["Hi"], [{"role": "user"}], [{"role": "user", "content": 5}]]
)
def test_malformed_messages_are_refused_by_that_name(messages):
    with pytest.raises(RequestError) as caught:
        Conversation.of(messages)
    assert caught.value.field == "messages"
