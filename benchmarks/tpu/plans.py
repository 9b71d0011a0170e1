"""Compiles the reference TPU configurations at full size, and prints a table of their plans."""

from jetllama import EngineConfig
from jetllama.analysis.plan import plan
from jetllama.engine.devices import stay_on_cpu
from jetllama.util.tables import markdown_table

CONFIGURATIONS = [  # model, size, topology, batch, int8 weights and KV
    ("llama-2", "7b", "v4-8", 96, False),
    ("llama-2", "13b", "v5e-8", 96, True),
    ("llama-3", "8b", "v5e-8", 128, False),
    ("llama-3", "8b", "v5e-8", 256, True),
    ("llama-3.2", "1b", "v5e-1", 128, False),
    ("llama-3.3", "70b", "v6e-8", 128, True),
]


def main() -> None:
    stay_on_cpu()
    heading = (
        "Model|Slice|Batch|Weights, GiB|Cache, GiB|Temporaries, MiB: decode / prefill / sampling|"
        "All-reduces|KV cache copies, dequantized weights, gathers|Largest batch|Ceiling, tokens/s"
    )
    rows = [heading.split("|")]
    for model, size, topology, batch, int8 in CONFIGURATIONS:
        flags = {"quantize_weights": int8, "quantize_kv_cache": int8, "max_cache_length": 2048}
        p = plan(EngineConfig(model=model, size=size, batch_size=batch, **flags), topology)
        temporaries = (p.temp_bytes, p.prefill.temp_bytes, p.sampling.temp_bytes)
        faults = p.cache_copies, p.dequantized_weights, p.all_gathers + p.prefill.all_gathers
        rows.append(
            [
                f"{model} {size} {'int8' if int8 else 'bf16'}",
                topology,
                str(batch),
                f"{p.weight_bytes / 2**30:.2f}",
                f"{p.cache_bytes / 2**30:.2f}",
                " / ".join(f"{size / 2**20:.0f}" for size in temporaries),
                str(p.all_reduces),
                ", ".join(map(str, faults)),
                str(p.largest_batch),
                f"{p.ceiling_tokens_per_s:,.0f}",
            ]
        )
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
