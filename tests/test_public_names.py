"""docs/reference.md lists what must keep working. A name may be added there, and never removed."""

import dataclasses
import inspect
import re
from importlib import import_module
from types import SimpleNamespace

import jetllama
from jetllama.cli import jetstream_pytorch
from jetllama.cli.flags import CommonFlags
from jetllama.cli.main import COMMANDS
from jetllama.runtime.client import Stats
from jetllama.server.dialects.anthropic.bodies import MessagesBody
from jetllama.server.dialects.openai.bodies import GenerationBody
from jetllama.server.dialects.openai.chat import ChatBody
from jetllama.server.dialects.openai.completions import CompletionBody
from jetllama.server.dialects.pooling import EmbeddingsBody, RerankBody
from jetllama.server.dialects.responses.bodies import ResponsesBody
from jetllama.server.grpc import protocol
from jetllama.server.http.routes import build_app
from jetllama.server.metrics import Metrics
from jetllama.server.served_loras import ServedLoras
from jetllama.server.tenants import ANONYMOUS
from tests.processes import ROOT
from tests.reference import listed


def fields(*groups):
    return [field.name for group in groups for field in dataclasses.fields(group)]


def test_python_names():
    assert set(listed("`jetllama`")) == set(jetllama.__all__)
    for name in ("SamplingParams", "Completion"):
        extra = ["message", "add"] if name == "Completion" else []
        assert listed(f"`{name}`") == fields(getattr(jetllama, name)) + extra
    for name in ("Delta", "Logprob"):
        assert tuple(listed(f"`{name}`")) == getattr(jetllama, name)._fields
    properties = [
        name for name, value in vars(jetllama.Result).items() if isinstance(value, property)
    ]
    assert listed("`Result`") == fields(jetllama.Result) + properties
    for kind in ("LLM", "AsyncLLM"):
        methods = {
            name: list(inspect.signature(f).parameters)[1:]
            for name, f in vars(getattr(jetllama, kind)).items()
            if name[0] != "_"
        }
        assert listed(f"`{kind}`") == [
            f"{name}({', '.join(arguments)})" for name, arguments in methods.items()
        ]


def test_flags():
    engine = fields(jetllama.EngineConfig)
    assert listed("Engine flags") == [f"--{name}" for name in engine]
    assert listed("Every command") == [f"--{name}" for name in fields(CommonFlags)]
    theirs = re.findall(r"`--(\w+)", (ROOT / "docs/migrating.md").read_text())
    assert set(fields(jetstream_pytorch.Flags)) <= set(theirs)
    for command in COMMANDS:
        groups = import_module(f"jetllama.cli.{command}").GROUPS
        own = fields(*(group for group in groups if group is not jetllama.EngineConfig))
        assert listed(f"`jetllama {command}`") == [f"--{name}" for name in own]


def test_routes_and_request_fields():
    processor = SimpleNamespace(tokenizer=None, bounds=SimpleNamespace(length=1))
    routes = build_app(
        SimpleNamespace(input_processor=processor, adapters=ServedLoras(), tenants=()), "m", False
    ).routes
    assert listed("HTTP") == [
        f"{min(route.methods)} {route.path_format}" for route in routes if route.include_in_schema
    ]
    services = map(protocol.POOL.FindServiceByName, (protocol.SERVICE, protocol.ADAPTER_SERVICE))
    assert listed("gRPC") == [method.full_name for each in services for method in each.methods]
    assert listed("Fields of both") == list(GenerationBody.model_fields)
    for label, body in (
        ("Fields of responses", ResponsesBody),
        ("Fields of messages", MessagesBody),
        ("Fields of embeddings", EmbeddingsBody),
        ("Fields of rerank", RerankBody),
    ):
        assert listed(label) == list(body.model_fields)
    for label, body in (("Fields of completions", CompletionBody), ("Fields of chat", ChatBody)):
        assert listed(label) == [
            name for name in body.model_fields if name not in GenerationBody.model_fields
        ]


def test_metrics():
    loop = SimpleNamespace(stats=Stats)
    served = {
        family.name + "_total" * (family.type == "counter")
        for family in Metrics(loop).seen_by(ANONYMOUS).collect()
        if not family.name.startswith("process_")
    }
    table = (ROOT / "docs/monitoring.md").read_text().split("| Metric |")[1].split("\n\n")[0]
    names = re.findall(r"`(\w+)`", table)
    names += re.findall(r"`(vllm:\w+)`", (ROOT / "docs/monitoring.md").read_text())
    assert served == {"jetstream" * name.startswith("_") + name for name in names}


def test_environment_variables():
    source = "".join(path.read_text() for path in (ROOT / "jetllama").rglob("*.py"))
    page = (ROOT / "docs/reference.md").read_text()
    assert set(re.findall(r"JETLLAMA_\w+", source)) == set(re.findall(r"JETLLAMA_\w+", page))
