"""16 streams over 8 LoRA adapters of rank 16 on every projection, beside the base model alone."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from safetensors.numpy import save_file

from benchmarks.measuring import decode_rate, prefill_rate
from jetllama import LLM
from jetllama.api.config import DEFAULT_CHECKPOINT
from jetllama.models.config import ModelConfig
from jetllama.models.lora import adaptable_matmuls
from jetllama.util.tables import markdown_table

ROUNDS = 15
ADAPTERS = 8
RANK = 16
FLAGS = {"quantize_weights": True, "quantize_kv_cache": True, "max_cache_length": 512}


def write_adapter(model: ModelConfig, folder: Path, seed: int) -> Path:
    random = np.random.default_rng(seed)
    factors = {}
    for tensor in (tensor for projections in adaptable_matmuls(model) for tensor in projections):
        outputs, inputs = model.shape(tensor.name)
        module = "base_model.model." + tensor.label.removesuffix(".weight")
        for name, shape in (("lora_A", (RANK, inputs)), ("lora_B", (outputs, RANK))):
            factors[f"{module}.{name}.weight"] = random.normal(0, 0.02, shape).astype(np.float32)
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
    return folder


def main(checkpoint: str = DEFAULT_CHECKPOINT) -> None:
    base = LLM(checkpoint, **FLAGS)
    names = [str(number) for number in range(ADAPTERS)]
    with tempfile.TemporaryDirectory() as root:
        paths = {
            name: write_adapter(base.layout.model, Path(root, name), int(name)) for name in names
        }
        adapted = LLM(checkpoint, lora=paths, **FLAGS)
    for llm in (base, adapted):
        llm.warm_up()
    measures = {
        "16 streams": lambda llm, loras: decode_rate(llm, 16, 16, 32, loras),
        "One stream": lambda llm, loras: decode_rate(llm, 1, 16, 32, loras),
        "Prefill of 256": lambda llm, loras: prefill_rate(llm, 256, loras[0]),
    }
    rows = [("Tokens/s", "Adapters off", "With adapters", "Ratio")]
    for name, measure in measures.items():
        pairs = [(measure(base, [None]), measure(adapted, names)) for _ in range(ROUNDS)]
        off, on = map(median, zip(*pairs))
        rows.append((name, f"{off:.0f}", f"{on:.0f}", f"{median(b / a for a, b in pairs):.2f}"))
    print(markdown_table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
