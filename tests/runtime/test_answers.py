"""Deltas are read as events, and a conversation is checked once."""

import pytest

from jetllama import Delta, RequestError, SamplingParams
from jetllama.api.request import Request
from jetllama.chat.conversation import Conversation
from jetllama.chat.events import Finish, Text
from jetllama.runtime.answers import Answers, Transcript, Usage


def test_interleaved_deltas_join_into_answers_numbered_through_all_the_prompts():
    first = Request(prompt=[1, 2, 3], params=SamplingParams(n=2), max_tokens=2, cached_tokens=2)
    second = Request(prompt=[4], params=SamplingParams(), max_tokens=0)
    answers = Answers([first, second])
    transcript = Transcript()
    for request, delta in [
        (second, Delta(0, (), "", finish_reason="length")),
        (first, Delta(1, (5,), "a")),
        (first, Delta(0, (9,), "", finish_reason="stop")),
        (first, Delta(1, (6,), "b", finish_reason="length")),
    ]:
        transcript.add(answers.read([(request, delta)]))
    assert transcript.events() == [
        Text(0, "", [9], []),
        Finish(0, "stop", stopped_by=9),
        Text(1, "ab", [5, 6], []),
        Finish(1, "length"),
        Text(2, "", [], []),
        Finish(2, "length"),
    ]
    assert answers.usage() == Usage(prompt_tokens=4, cached_tokens=2, answer_tokens=3)


@pytest.mark.parametrize(
    "messages", [[], ["Hi"], [{"role": "user"}], [{"role": "user", "content": 5}]]
)
def test_malformed_messages_are_refused_by_that_name(messages):
    with pytest.raises(RequestError) as caught:
        Conversation.of(messages)
    assert caught.value.field == "messages"
