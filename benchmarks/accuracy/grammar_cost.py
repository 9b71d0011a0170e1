"""Does the grammar lose any call that the model gets right without it?

    python -m benchmarks.accuracy.grammar_cost QUESTIONS.jsonl [CHECKPOINT]

Each line has `messages`, one `tool` in OpenAI's form, and the values `accepted` for each argument,
where "" means that it may be left out. Each is answered greedily twice from the same prompt, with
the grammar and without it: once with the tool's properties as given, and once with them sorted.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from jetllama import LLM, SamplingParams

PARAMS = SamplingParams(temperature=0, max_tokens=200)


def with_sorted_properties(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    nested = {key: with_sorted_properties(each) for key, each in value.items()}
    if isinstance(nested.get("properties"), dict):
        nested["properties"] = dict(sorted(nested["properties"].items()))
    return nested


def loosely(value: Any) -> Any:
    """The leaderboard compares strings without their case, spaces and punctuation."""
    if isinstance(value, list):
        return list(map(loosely, value))
    return re.sub(r"[ ,./\-_*^]", "", value).lower() if isinstance(value, str) else value


def is_right(calls: list[Any], question: dict[str, Any]) -> bool:
    match calls:
        case [{"name": name, "arguments": dict(arguments)}]:
            accepted = question["accepted"]
            return (
                name == question["tool"]["function"]["name"]
                and arguments.keys() <= accepted.keys()
                and all(
                    loosely(arguments.get(key, "")) in loosely(accepted[key]) for key in accepted
                )
            )
    return False


def parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def main(path: str, checkpoint: str = "ibm-granite/granite-4.0-350m") -> None:
    """The answers without a grammar are read as `<tool_call>` tags."""
    questions = list(map(json.loads, Path(path).read_text().splitlines()))
    llm = LLM(checkpoint)
    for label, arrange in (("as given", dict), ("sorted", with_sorted_properties)):
        held = [
            llm.chat(each["messages"], PARAMS, tools=[arrange(each["tool"])])[0]
            for each in questions
        ]
        free = llm.generate([result.prompt_token_ids for result in held], PARAMS)
        right_with, right_without = set(), set()
        for question, with_grammar, without in zip(questions, held, free):
            functions = [call["function"] for call in with_grammar.outputs[0].tool_calls]
            calls = [each | {"arguments": parsed(each["arguments"])} for each in functions]
            if is_right(calls, question):
                right_with.add(question["id"])
            text = llm.tokenizer.decode(without.token_ids, specials=True)
            tagged = re.findall(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL)
            if is_right(list(map(parsed, tagged)), question):
                right_without.add(question["id"])
        print(
            f"Properties {label}: of {len(questions)}, {len(right_with)} are right with the grammar "
            f"and {len(right_without)} without. It loses {sorted(right_without - right_with)}."
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
