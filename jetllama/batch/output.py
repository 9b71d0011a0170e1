"""The output file, which is also the record of what has been done."""

import fcntl
import json
import os
from pathlib import Path
from typing import Any, BinaryIO

from jetllama.batch.requests import ID_PREFIX
from jetllama.errors import ConfigError

_LINE_START = b'{"id": "' + ID_PREFIX.encode()


def reply_line(reply_id: str, custom_id: str | None, status: int, body: bytes, model: str) -> bytes:
    """For a request that an API answered or refused. `body` is JSON already, and `model` a fingerprint."""
    fields = {"id": reply_id, "custom_id": custom_id, "model_fingerprint": model, "error": None}
    head = json.dumps(fields).removesuffix("}")
    response = json.dumps({"status_code": status, "request_id": reply_id}).removesuffix("}")
    return f'{head}, "response": {response}, "body": '.encode() + body + b"}}\n"


def error_line(reply_id: str, custom_id: str | None, message: str) -> bytes:
    """For a line that is no request."""
    error = {"code": "invalid_request", "message": message}
    line = {"id": reply_id, "custom_id": custom_id, "error": error, "response": None}
    return json.dumps(line).encode() + b"\n"


def _model_of(reply: dict[str, Any]) -> str | None:
    response = reply["response"]
    if response is None or response["status_code"] != 200:
        return None
    return str(reply.get("model_fingerprint") or response["body"]["model"])


class Output:
    """Only ever grows by whole lines, so a run that is killed can be taken up again."""

    def __init__(self, path: Path) -> None:
        """Locks the file, and reads which replies it has. Nothing in it changes until `resume`."""
        if path.exists() and not path.is_file():
            raise ConfigError(f"--output={path} must be a plain file, since it records progress")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._file: BinaryIO = path.open("a+b")
        self.done: set[str] = set()
        self.failed = 0  # Of those that are done.
        # The fingerprint of each model that has answered, or else its name.
        self.models: set[str] = set()
        self._whole_bytes = 0
        try:
            self._lock()
            self._read()
        except ConfigError:
            self._file.close()
            raise

    def resume(self) -> None:
        """Removes a last line that was cut short, so that it is answered again."""
        self._file.truncate(self._whole_bytes)

    def write(self, line: bytes, *, failed: bool) -> None:
        self._file.write(line)
        self._file.flush()
        self.failed += failed

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another `jetllama batch` is writing {self._path}") from None

    def _read(self) -> None:
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            foreign = ConfigError(
                f"line {number} of {self._path} is not a reply of `jetllama batch`; "
                "choose another --output"
            )
            if not (line.startswith(_LINE_START) or _LINE_START.startswith(line)):
                raise foreign
            if not line.endswith(b"\n"):
                return
            try:
                reply = json.loads(line)
                self.failed += bool(reply["error"]) or reply["response"]["status_code"] != 200
                if model := _model_of(reply):
                    self.models.add(model)
            except (ValueError, LookupError, TypeError, AttributeError):
                raise foreign from None
            self.done.add(reply["id"])
            self._whole_bytes += len(line)
