"""Three agent frameworks, with their defaults, each calling a tool through a running server.

pip install langchain-openai 'pydantic-ai-slim[openai]' openai-agents
jetllama serve ibm-granite/granite-4.0-350m --quantize_weights --temperature=0
python examples/agent_frameworks.py [URL]
"""

import os
import sys

import agents
import pydantic_ai
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

QUESTION = "What is the weather in Paris right now?"
MODEL = "granite"  # Any name will do, unless the server has --served_model_name.


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    print(f"  get_weather({city!r})")
    return "It is 17 degrees and raining."


def with_langchain() -> str:
    weather = tool(get_weather)
    model = ChatOpenAI(model=MODEL).bind_tools([weather])
    messages = [HumanMessage(QUESTION)]
    while (reply := model.invoke(messages)).tool_calls:
        messages += [reply, *map(weather.invoke, reply.tool_calls)]
    return reply.content


def with_pydantic_ai() -> str:
    return pydantic_ai.Agent(f"openai:{MODEL}", tools=[get_weather]).run_sync(QUESTION).output


def with_openai_agents() -> str:
    agents.set_tracing_disabled(True)  # Or it sends each run to OpenAI.
    agent = agents.Agent(name="Forecaster", model=MODEL, tools=[agents.function_tool(get_weather)])
    return agents.Runner.run_sync(agent, QUESTION).final_output


def main(url: str = "http://127.0.0.1:8000") -> None:
    os.environ["OPENAI_BASE_URL"] = f"{url}/v1"
    os.environ["OPENAI_API_KEY"] = os.environ.get("JETLLAMA_API_KEY", "unused")
    for framework in (with_langchain, with_pydantic_ai, with_openai_agents):
        print(framework.__name__.removeprefix("with_"))
        print(f"  {framework()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
