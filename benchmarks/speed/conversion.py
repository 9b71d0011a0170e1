"""Time and peak anonymous memory of `jetllama convert`, on Linux.

usage: python -m benchmarks.speed.conversion CHECKPOINT [FLAGS...]

CHECKPOINT may be a number of layers, which
stands for a synthetic Llama-3-8B of that depth (16 GB of temporary files at 32).
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import tokenizers
from safetensors.numpy import save_file

from jetllama.checkpoint_convert.checkpoint import RandomCheckpoint
from jetllama.models.presets import find_preset


def write_synthetic(folder: Path, layers: int) -> Path:
    c = replace(find_preset("llama-3", "8b"), layers=layers)
    noise, files = RandomCheckpoint(c), {}
    for name, tensor in c.tensors.items():
        files[tensor.label] = f"{name}.safetensors"
        save_file(
            {tensor.label: noise.read(name, noise.whole(name))}, folder / f"{name}.safetensors"
        )
    config = {
        "num_hidden_layers": layers,
        "hidden_size": c.embed,
        "intermediate_size": c.mlp,
        "vocab_size": c.vocab,
    }
    config |= {"num_attention_heads": c.heads, "num_key_value_heads": c.kv_heads}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({str(i): i for i in range(c.vocab)}, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def main(checkpoint: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as output:
        source = (
            write_synthetic(Path(inputs), int(checkpoint)) if checkpoint.isdecimal() else checkpoint
        )
        command = [
            "convert",
            f"--input_checkpoint_dir={source}",
            f"--output_checkpoint_dir={output}",
            *flags,
        ]
        start, peak = time.monotonic(), 0
        process = subprocess.Popen([sys.executable, "-m", "jetllama", *command])
        while process.poll() is None:
            with suppress(OSError, TypeError):  # It is exiting.
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, int(re.search(r"RssAnon:\s+(\d+)", status)[1]))
            time.sleep(0.005)
        print(f"{time.monotonic() - start:.0f} s, peak anonymous memory {peak / 2**20:.2f} GiB")
        sys.exit(process.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
