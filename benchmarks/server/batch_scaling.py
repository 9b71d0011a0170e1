"""How `jetllama batch` grows with its file: each size is killed twice, and then run to its end.

usage: python -m benchmarks.server.batch_scaling [ENGINE FLAGS...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import fresh_prompt
from jetllama.util.tables import markdown_table

SIZES = (2500, 10_000, 40_000)


def write_requests(path: Path, lines: int) -> None:
    with path.open("w") as file:
        for number in range(lines):
            body = {"prompt": [token % 256 for token in fresh_prompt(8)], "max_tokens": 2}
            request = {"custom_id": str(number), "url": "/v1/completions", "body": body}
            print(json.dumps(request), file=file)


def run(command: list[str], output: Path, kill_at: int | None) -> int:
    """Returns the peak memory, in MiB."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    if kill_at is not None:
        while not output.exists() or output.read_bytes().count(b"\n") < kill_at:
            assert process.poll() is None, "it ended before it could be killed"
            time.sleep(0.2)
        process.kill()
    _, _, usage = os.wait4(process.pid, 0)
    return usage.ru_maxrss >> 10


def main(*flags: str) -> None:
    rows = [("Lines", "Seconds, over the three runs", "Peak MiB")]
    for lines in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            write_requests(source, lines)
            files = [f"--input={source}", f"--output={output}"]
            command = [sys.executable, "-m", "jetllama", "batch", *files, *flags]
            start = time.monotonic()
            peak = max(run(command, output, at) for at in (lines // 4, lines // 2, None))
            rows.append((f"{lines:,}", f"{time.monotonic() - start:.0f}", str(peak)))
            replies = list(map(json.loads, output.read_bytes().splitlines()))
        assert sorted(int(reply["custom_id"]) for reply in replies) == list(range(lines))
        assert all(reply["response"]["status_code"] == 200 for reply in replies)
    print(markdown_table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
