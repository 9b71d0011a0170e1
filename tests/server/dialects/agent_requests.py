"""Whole requests, with every field that Codex, Claude Code and opencode send at once."""

import json
import re

from tests import published

_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
_CACHED = {"cache_control": {"type": "ephemeral"}}


def _parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def _function(name):
    return {"name": name, "description": "Does it.", "parameters": _SCHEMA}


def _codex(*tools, **fields):
    turns = [("developer", "Be brief."), ("developer", "Ask first.", "No network.")]
    turns += [("user", "The folder is empty."), ("user", "Hello")]
    return "/v1/responses", {
        "model": "tiny",
        "stream": True,
        "store": False,
        "input": [
            {
                "type": "message",
                "id": f"m{n}",
                "role": role,
                "content": _parts("input_text", *texts),
            }
            for n, (role, *texts) in enumerate(turns)
        ],
        "tools": [{"type": "function", "strict": False, **_function("run")}, *tools],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "one",
        "client_metadata": {"thread_id": "one", "turn_id": "two"},
        **fields,
    }


def _claude_code(*later):
    return "/v1/messages?beta=true", {
        "model": "tiny",
        "stream": True,
        "max_tokens": 128_000,
        "system": [*_parts("text", "Be brief."), {"type": "text", "text": "Be kind.", **_CACHED}],
        "messages": [{"role": "user", "content": _parts("text", "A reminder.", "Hello")}, *later],
        "tools": [
            {"name": "Read", "description": "Reads.", "input_schema": _SCHEMA},
            {"name": "Get", "description": "Gets.", "input_schema": _SCHEMA, "defer_loading": True},
        ],
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }


def _claude_code_with_result(part):
    call = {"type": "tool_use", "id": "one", "name": "Read", "input": {"path": "a"}}
    result = {"type": "tool_result", "tool_use_id": "one", "content": [part], **_CACHED}
    return _claude_code(
        {"role": "system", "content": "Ask first."},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    )


def _opencode():
    return "/v1/chat/completions", {
        "model": "tiny",
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": 32_000,
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": _function("run")}],
        "tool_choice": "auto",
    }


OWN = [  # Each is a path and a body.
    _codex(
        {
            "type": "namespace",
            "name": "files",
            "description": "For files.",
            "tools": [{"type": "function", "strict": False, **_function("read")}],
        },
        {"type": "web_search", "external_web_access": False},
        reasoning={"summary": "auto"},
    ),
    _codex(
        {
            "type": "custom",
            "name": "patch",
            "description": "Edits.",
            "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'},
        },
        {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": {}},
        {"type": "web_search", "external_web_access": False, "search_content_types": ["text"]},
        reasoning={"effort": "medium"},
        text={"verbosity": "low"},
    ),
    _claude_code(
        {
            "role": "system",
            "content": [{"type": "text", "text": "Ask first.", **_CACHED}],
            "output_config": {"effort": "medium"},
        }
    ),
    _claude_code_with_result({"type": "tool_reference", "tool_name": "Get"}),
    _claude_code_with_result(
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    ),
    _opencode(),
]


def recorded():
    """Those of the real agents, whose texts and schemas were taken out."""
    shapes = published.path("requests/client-shapes.json").read_text()
    shapes = re.sub(r"<text \d+ chars>", "x", shapes).replace('"<JSON schema>"', "{}")
    return [(shape["path"], shape["body"]) for shape in json.loads(shapes).values()]
