"""Tools and a history of their use, for the tests of chat."""


def tool(name, description, **properties):
    described = {key: {"description": f"The {key}.", **each} for key, each in properties.items()}
    parameters = {"type": "object", "properties": described, "required": [*properties]}
    function = {"name": name, "description": description}
    return {
        "type": "function",
        "function": function | {"parameters": parameters | {"additionalProperties": False}},
    }


WEATHER = tool("get_weather", "Get the current weather in a city.", city={"type": "string"})
ADD = tool("add", "Add two numbers.", a={"type": "integer"}, b={"type": "integer"})
TOOLS = [WEATHER, ADD]
QUESTION = {"role": "user", "content": "What is the weather in Paris right now?"}
RESULT = "It is 17 degrees and raining."
CALL = {"name": "get_weather", "arguments": {"city": "Paris"}}
HISTORY = [
    QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "a1b2c3d4e", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": RESULT},
]
