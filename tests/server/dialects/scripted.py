"""A server whose model says what a script tells it to. All else is the product's own.

The prompt is rendered and prefilled, so the prefix cache is real. A scripted answer must pass the
grammar that the request would have had, and is parsed as any answer is.

As a program: `python -m tests.server.dialects.scripted FOLDER TOKENIZER ANSWERS_AS_JSON`, on port 8000.
"""

import json
import logging
import re
import sys
from dataclasses import replace

import uvicorn
from llguidance import regex_to_lark

from jetllama import LLM
from jetllama.grammar.constraint import allows
from jetllama.grammar.spec import GrammarSpec
from jetllama.server.http.routes import build_app
from jetllama.server.metrics import Metrics
from jetllama.server.service import Service
from jetllama.util import logs

logger = logging.getLogger("jetllama.scripted")


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedService(Service):
    """Each request that has tools takes the next of `answers`. Any other is answered "OK"."""

    def __init__(self, llm, answers=()):
        super().__init__(llm.client, Metrics(None), None)
        self.answers = list(answers)
        self.prompts = []

    async def requests_for(self, query, size, tenant):
        (request,) = await super().requests_for(query, size, tenant)
        tokenizer = self.input_processor.tokenizer
        self.prompts.append(tokenizer.decode(request.prompt, specials=True))
        logger.info("Prompt: %r", self.prompts[-1][-1000:])
        text = "OK"
        if request.grammar and request.grammar.tools and self.answers:
            text = self.answers.pop(0)
            constraint = self.client.grammars.compile(request.grammar).new_constraint()
            for token in tokenizer.encode_with_specials(text):
                assert allows(constraint.mask, token), text
                constraint.advance(token)
        exactly = regex_to_lark(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text))
        # The tools stay, since the parser needs their schemas.
        tools = request.grammar.tools if request.grammar else ()
        return [replace(request, grammar=GrammarSpec(rules=f"start: /{exactly}/", tools=tools))]


def main(folder, tokenizer, answers):
    logs.configure("info", "text")
    with LLM(folder, tokenizer_path=tokenizer, batch_size=2) as llm:
        app = build_app(
            ScriptedService(llm, json.loads(answers)), "scripted", only_that_model=False
        )
        uvicorn.run(app, port=8000, access_log=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
