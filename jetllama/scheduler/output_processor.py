"""Turns one answer's tokens into deltas. Every caller's answers are decoded and parsed here."""

import logging
from collections.abc import Sequence

from jetllama.api.outputs import Delta, Logprob
from jetllama.api.request import Request
from jetllama.chat.parser import AnswerParser, ToolCallDelta
from jetllama.errors import JetllamaError
from jetllama.scheduler.request_state import RequestState
from jetllama.tokenization.streaming import StopChecker, TextStream
from jetllama.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def _stop_tokens(request: Request, tokenizer: Tokenizer) -> dict[int, str | int | None]:
    """The tokens that end an answer, each with its `stop_reason`."""
    params = request.params
    reasons: dict[int, str | int | None] = {}
    if not params.ignore_eos:
        reasons |= dict.fromkeys(tokenizer.stop_ids)
    reasons |= {token: token for token in params.stop_token_ids}
    # A special token adds no text, so a stop string that names one can match only as its id.
    specials = tokenizer.specials
    return reasons | {specials[stop]: stop for stop in params.stop if stop in specials}


class OutputProcessor:
    """Stop strings apply to the answer's text alone, and not to its reasoning or its tool calls."""

    def __init__(self, state: RequestState, answer: int, tokenizer: Tokenizer) -> None:
        request = state.request
        params = request.params
        self.stop_tokens = _stop_tokens(request, tokenizer)
        markers = tokenizer.special_markers if request.answer_format or request.grammar else None
        self.decoder = TextStream(
            tokenizer,
            # Under a schema or regex, even a leading space is part of what must match.
            fresh=request.starts_turn and not params.guided,
            shown=markers if params.skip_special_tokens else tokenizer.specials,
        )
        self._answer = answer
        self._parser = state.parsers[answer]
        self._stops = None
        if params.stop:
            self._stops = StopChecker(params.stop, keeps_stop=params.include_stop_str_in_output)
        self._tokens_before_stops = params.min_tokens

    @property
    def only_decodes(self) -> bool:
        """Whether the text of a token in mid-answer is just what `decoder` gives for it."""
        return self._parser is None and self._stops is None

    def push(
        self, token_ids: Sequence[int], logprobs: Sequence[Logprob] = (), ending: str | None = None
    ) -> Delta:
        """The delta for the answer's next tokens. A stop token or string among them ends it.

        `ending` is the finish reason if the answer ends here in any case.
        """
        spoken, stop_reason = token_ids, None
        if token_ids and token_ids[-1] in self.stop_tokens:
            spoken, stop_reason, ending = token_ids[:-1], self.stop_tokens[token_ids[-1]], "stop"
        text = "".join(map(self.decoder.push, spoken))
        if ending:
            text += self.decoder.flush()

        parser = self._parser
        reasoning, reasoning_tokens = "", 0
        calls: Sequence[ToolCallDelta] = ()
        if parser:
            was_reasoning = parser.is_reasoning
            reasoning, text, calls = _parse(parser, text, last=ending is not None)
            reasoning_tokens = len(token_ids) if was_reasoning or parser.is_reasoning else 0
            if ending == "stop" and parser.made_calls:
                ending, stop_reason = "tool_calls", None

        self._tokens_before_stops -= len(token_ids)
        if self._stops and self._tokens_before_stops < 0:
            text = self._stops.push(text)
            if self._stops.found:
                ending, stop_reason, calls = "stop", self._stops.found, ()
            elif ending or (parser and parser.is_calling):
                text += self._stops.flush()
        return Delta(
            self._answer,
            token_ids,
            text,
            logprobs,
            ending,
            reasoning,
            calls,
            stop_reason,
            reasoning_tokens,
        )


def _parse(parser: AnswerParser, text: str, last: bool) -> tuple[str, str, Sequence[ToolCallDelta]]:
    """Any other kind of error would fail the whole step, and so other callers' requests."""
    try:
        return parser.push(text, last=last)
    except Exception as error:
        logger.exception("An answer could not be parsed")
        raise JetllamaError("the answer could not be parsed; see the log") from error
