"""Whatever the template, the model is shown all of a conversation, in order and with its roles."""

import random
import re
from itertools import count

import pytest

from jetllama import SamplingParams
from jetllama.chat.conversation import Conversation
from jetllama.chat.templates import profile_of, render_chat
from tests.chat.chat_templates import (
    FORMATS,
    as_transformers_renders,
    processor_for,
    processor_with,
)
from tests.chat.toolbox import HISTORY, QUESTION, TOOLS, tool
from tests.checkpoints import admit

MARK = re.compile(r"~\d+~")
# What begins each role's text, in any of the templates.
HEADERS = {
    "system": r"\[SYSTEM_PROMPT\]",
    "user": r"\[INST\]|<｜User｜>|</tool_response>",
    "assistant": r"\[/(?:INST|SYSTEM_PROMPT|TOOL_RESULTS|AVAILABLE_TOOLS)\]"
    r"|\[TOOL_CALLS\]|<｜Assistant｜>|outputs▁end|<tool_response\|>",
    "tool": r"\[TOOL_RESULTS\]|output▁begin|<tool_response>|<\|tool_response>response:",
    "reasoning": r"<\|channel\|>analysis",
}
HEADER = re.compile(
    r"<(?:\|im_start\||\|start_header_id\||\|start_of_role\||start_of_turn)>(?P<named>\w+)|"
    r"<\|(?:start\|>|turn>|header_start\|>|(?=(?:system|user|assistant|tool)\|>))(?P<also>\w+)|"
    + "|".join(f"(?P<{role}>{pattern})" for role, pattern in HEADERS.items())
)
OTHER_NAMES = {"model": "assistant", "developer": "system"}
OTHER_NAMES |= dict.fromkeys(["ipython", "environment", "functions"], "tool")
WITHOUT_SYSTEM_TURNS = (
    "no_system",
    "system_in_last_turn",
    "google-gemma-2",
    "mistralai-Mistral-Nemo",
)
WITH_REASONING_IN_PARTS = ("thinking_parts", "mistralai-Ministral")


def with_reasoning_in_parts(message):
    if "reasoning_content" not in message:
        return message
    thinking = {"type": "thinking", "thinking": message["reasoning_content"]}
    return message | {"content": [thinking, {"type": "text", "text": message["content"]}]}


def role_at(text, position):
    role = "system"
    for header in HEADER.finditer(text, 0, position):
        role = header["named"] or header["also"] or header.lastgroup
    return OTHER_NAMES.get(role, role)


class Sample:
    """A random conversation whose every text is a mark, with the roles of those in their order."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self._numbers = count()
        self.roles = {}
        self.messages = []
        self.rounds = []
        self.is_shuffled = False
        tidy = chance.choice(
            [None, None, None, ["user", "assistant"], ["user", "calls", "assistant"]]
        )
        if chance.random() < 0.6:
            self._say("system")
        for turn in range(chance.randint(not self.messages, 6)):
            role = chance.choice(["system", "user", "user", "assistant", "calls", "calls"])
            if tidy:
                role = tidy[turn % len(tidy)]
            self._call() if role == "calls" else self._say(role)
        self.tool_marks = [f"~{1000 + number}~" for number in range(chance.choice([0, 1, 2]))]
        text = {"type": "string"}
        self.tools = [tool(f"f{n}", mark, x=text) for n, mark in enumerate(self.tool_marks)] or None

    def _mark(self, role):
        mark = f"~{next(self._numbers)}~"
        self.roles[mark] = role
        return mark

    def _say(self, role):
        self.messages.append({"role": role, "content": self._mark(role)})
        if role == "assistant" and self.chance.random() < 0.3:
            self.messages[-1]["reasoning_content"] = "Let me see."

    def _call(self):
        chance = self.chance
        content = self._mark("assistant") if chance.random() < 0.4 else ""
        prefix = chance.choice(["", "call_"])
        calls = [
            {
                "id": f"{prefix}{next(self._numbers):09}",
                "type": "function",
                "function": {"name": "f0", "arguments": {"x": self._mark("assistant")}},
            }
            for _ in range(chance.choice([1, 1, 2, 3]))
        ]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": self._mark("tool")}
            for call in calls[: chance.choice([0, 3, 3, 3, 3])]
        ]
        self.rounds.append((calls, list(results)))
        if len(results) > 1 and chance.random() < 0.3:
            results.reverse()
            self.is_shuffled = True
        self.messages += [{"role": "assistant", "content": content, "tool_calls": calls}, *results]

    def orders(self):
        """As it was said; or with each result after its own call, where a turn holds only one."""
        interleaved = list(self.roles)
        for calls, results in self.rounds:
            for call, result in zip(calls, results):
                interleaved.remove(result["content"])
                place = interleaved.index(call["function"]["arguments"]["x"])
                interleaved.insert(place + 1, result["content"])
        return [list(self.roles), interleaved]

    def faults(self, text, *, system_may_move=False):
        """Marks that are not there once, not in order, or not under their own role."""
        found = MARK.findall(text)
        faults = {mark for mark in [*self.roles, *self.tool_marks] if found.count(mark) != 1}
        said = [mark for mark in found if mark in self.roles]
        if system_may_move and self.roles.get("~0~") == "system":
            said.sort(key=lambda mark: mark != "~0~")
        if said not in self.orders():
            faults.add("order")
        for mark in set(self.roles) - faults:
            if (role := role_at(text, text.index(mark))) != self.roles[mark]:
                faults.add((mark, self.roles[mark], role))
        return faults


def system_as_user(faults):
    return {fault for fault in faults if fault[1:] == ("system", "user")}


@pytest.mark.parametrize("template", FORMATS)
def test_nothing_is_lost_and_what_the_template_takes_is_as_in_transformers(template):
    tokenizer = processor_for(template).tokenizer
    opening = {("~0~", "system", "user")}
    allowed = opening if template.startswith(WITHOUT_SYSTEM_TURNS) else set()
    taken = 0
    for seed in range(600):
        sample = Sample(seed)
        ours = render_chat(tokenizer, Conversation.of(sample.messages, tools=sample.tools))
        messages = sample.messages
        if template.startswith(WITH_REASONING_IN_PARTS):
            messages = list(map(with_reasoning_in_parts, messages))
        try:
            theirs = as_transformers_renders(template, messages, sample.tools)
        except Exception:
            theirs = ""
        # Mistral Nemo's own place for the system message is beside the last question.
        if not (sample.is_shuffled or sample.faults(theirs, system_may_move=True) - allowed):
            assert ours == theirs, seed
            taken += 1
            continue
        faults = sample.faults(ours)
        assert faults == system_as_user(faults), (seed, ours)
        assert faults & opening <= allowed, (seed, ours)
    assert 10 < taken < 600


@pytest.mark.parametrize(("template", "expected"), FORMATS.items())
def test_a_template_is_known_by_what_it_does(template, expected):
    profile = profile_of(processor_for(template).tokenizer, with_tools=True)
    assert (profile.tool_format.name if profile.has_own_format else None) == expected


def test_words_in_a_template_s_source_mean_nothing():
    words = '{# tools tool_calls <tool_call> </think> ipython "parameters" must alternate #}'
    source = words + "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    profile = profile_of(processor_with(source).tokenizer, with_tools=True)
    assert not (profile.has_own_format or profile.reasoning_format or profile.alternates)


def rendered(template, messages, **options):
    return render_chat(processor_for(template).tokenizer, Conversation.of(messages, **options))


def calling(*ids):
    calls = [{"id": each, "function": {"name": "f", "arguments": {"of": each}}} for each in ids]
    return {"role": "assistant", "tool_calls": calls}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([calling("a", "b"), result("b", "B"), result("a", "A")], "a b A B"),
        ([calling("a", "b"), result("b", "B")], "a b none B"),
        ([calling("a"), calling("b"), result("a", "A"), result("b", "B")], "a A b B"),
        ([calling("a", "b"), result("b", "B"), QUESTION, result("a", "A")], "a b A B"),
        (
            [calling("a"), result("a", "A"), calling("b", "a"), result("a", "C"), result("", "B")],
            "a A b a B C",
        ),
        ([calling("a", "a"), result("a", "A"), result("a", "B")], "a a A B"),
    ],
)
def test_a_result_is_shown_in_the_place_of_its_own_call(messages, expected):
    text = rendered("reasoning", [QUESTION, *messages])
    found = re.findall(r'"of": "(\w)"|tool\n(\w)<|has (n)o result', text)
    assert " ".join("none" if gap else call + answer for call, answer, gap in found) == expected


def test_a_user_s_turn_after_a_result_is_a_user_s_turn():
    text = rendered("system_in_last_turn", [*HISTORY, {"role": "user", "content": "Thanks."}])
    assert text.endswith("raining.[/TOOL_RESULTS]</s>[INST]Thanks.[/INST]")


def test_tools_are_shown_once_when_a_question_is_repeated():
    messages = [QUESTION, {"role": "assistant", "content": "Dry."}, QUESTION]
    assert rendered("system_in_last_turn", messages, tools=TOOLS).count("[AVAILABLE_TOOLS]") == 1


def test_a_template_that_fails_on_a_schema_keeps_its_format():
    source = processor_for("args_marker").tokenizer.chat_template
    fussy = "{% for t in tools or () %}{{ '' + t.function.parameters.properties.text.type }}{% endfor %}"
    processor = processor_with(fussy + source)
    request = admit(processor, Conversation.of([QUESTION], tools=TOOLS))
    text = processor.tokenizer.decode(request.prompt, specials=True)
    assert "Add two numbers." in text and "[TOOL_CALLS]function_name[ARGS]" in text
    assert request.answer_format.tool_format == "mistral_args"


def test_a_template_that_shows_one_message_is_given_a_transcript():
    tokenizer = processor_with("Q: {{ messages[-1].content }}\nA:").tokenizer
    turns = [{"role": role, "content": role.upper()} for role in ("user", "assistant", "user")]
    assert render_chat(tokenizer, turns[:1]) == "Q: USER\nA:"
    assert (
        render_chat(tokenizer, turns) == "Q: user: USER\n\nassistant: ASSISTANT\n\nuser: USER\nA:"
    )


def test_calls_that_a_template_would_garble_are_written_for_it():
    source = processor_for("pythonic").tokenizer.chat_template.replace(
        "={{ python(value) }}", '="{{ value }}"'
    )
    call = {"id": "1", "function": {"name": "add", "arguments": {"a": 1, "b": 'x"'}}}
    conversation = Conversation.of([QUESTION, {"role": "assistant", "tool_calls": [call]}])
    assert '[add(a=1, b="x\\"")]' in render_chat(processor_with(source).tokenizer, conversation)


@pytest.mark.parametrize("arguments", ["null", "[1]", '"x"', '{"cut sh', None, [1]])
def test_a_past_call_without_an_object_does_not_end_the_conversation(arguments):
    call = {"id": "1", "function": {"name": "no such tool", "arguments": arguments}}
    text = rendered("reasoning", [QUESTION, {"role": "assistant", "tool_calls": [call]}])
    assert '{"name": "no such tool", "arguments": {}}' in text


def test_the_model_is_shown_the_schema_of_its_answer_after_the_last_question():
    processor = processor_for("no_system")

    def prompt(schema):
        request = admit(processor, Conversation.of([QUESTION]), SamplingParams(json_schema=schema))
        return processor.tokenizer.decode(request.prompt, specials=True)

    shown = prompt({"properties": {"author": {}}})
    assert re.search(r'right now\?\n\n.*\n{"properties": {"author": {}}}<end_of_turn>', shown)
    assert prompt({"type": "object"}) == prompt(None)
