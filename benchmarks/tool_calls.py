"""Samples 20 answers at temperature 1.2 for each of ten tools, and checks every call that finishes."""

import json
import sys
from collections import Counter

import jsonschema

from jetllama import LLM, SamplingParams

TEXT = {"type": "string"}
POINT = {
    "type": "object",
    "properties": {"x": {"type": "number"}, "y": {"type": "number"}},
    "required": ["x", "y"],
}
TOOLS = {  # Each one's parameters, and a question that calls for it.
    "get_weather": ({"city": TEXT, "unit": {"enum": ["C", "F"]}}, "What is the weather in Oslo?"),
    "add": ({"a": {"type": "integer"}, "b": {"type": "integer"}}, "Add 1250 and 377."),
    "set_volume": ({"level": {"type": "integer", "minimum": 0, "maximum": 10}}, "Set it to 50."),
    "book_day": ({"day": {"type": "string", "format": "date"}}, "Book the third of May, 2027."),
    "find_zip": ({"zip": {"type": "string", "pattern": "^[0-9]{5}$"}}, "Look up zip code SW1A."),
    "tag_photo": (
        {"tags": {"type": "array", "items": TEXT, "minItems": 2, "maxItems": 3}},
        "Tag it: cat.",
    ),
    "move_to": ({"point": POINT}, "Move to 3.5, -2."),
    "set_alarm": ({"on": {"type": "boolean"}, "label": {"type": ["string", "null"]}}, "Alarm off."),
    "open_item": (
        {"id": {"anyOf": [{"type": "integer"}, {"const": "latest"}]}},
        "Open the newest.",
    ),
    "get_time": ({}, "What time is it?"),
}


def main(checkpoint: str = "ibm-granite/granite-4.0-350m") -> None:
    llm = LLM(checkpoint, quantize_weights=True, max_cache_length=512)
    params = SamplingParams(temperature=1.2, n=20, max_tokens=80, seed=0)
    counts = Counter()
    for name, (properties, question) in TOOLS.items():
        schema = {"type": "object", "properties": properties, "required": [*properties]}
        function = {"name": name, "description": name.replace("_", " "), "parameters": schema}
        tools = [{"type": "function", "function": function}]
        (result,) = llm.chat([{"role": "user", "content": question}], params, tools=tools)
        for output in result.outputs:
            counts[f"answers that ended by {output.finish_reason}"] += 1
            finished = (
                output.tool_calls[:-1] if output.finish_reason == "length" else output.tool_calls
            )
            for call in finished:
                assert call["function"]["name"] == name
                arguments = json.loads(call["function"]["arguments"])
                jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
                counts["calls that are valid"] += 1
    print(*(f"{count} {what}" for what, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
