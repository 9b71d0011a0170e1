"""The errors that users see. Each message is one line that names the cause and the fix."""


class JetllamaError(Exception):
    """The base of every error that jetllama raises on purpose."""


class ConfigError(JetllamaError, ValueError):
    """A flag, file or checkpoint cannot be used."""


class RequestError(JetllamaError, ValueError):
    """One request is invalid. Others are unaffected."""


class PromptTooLongError(RequestError):
    """The prompt has more tokens than the engine takes."""


class UnsupportedError(RequestError):
    """A request asks for something that this server does not do."""


class OverloadedError(JetllamaError):
    """The queue is full. The same request may succeed later."""


class UnavailableError(JetllamaError):
    """The engine is shutting down or has stopped."""


class StepError(JetllamaError):
    """The model failed while it ran this request."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit in one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
