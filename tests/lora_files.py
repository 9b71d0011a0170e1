"""Adapters that `peft` makes and saves, and `peft` as the oracle for them."""

from functools import cache

KINDS = {
    "all": {"r": 16, "lora_alpha": 24, "target_modules": "all-linear"},
    "qv": {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "one layer": {
        "r": 8,
        "lora_alpha": 80,
        "target_modules": ["up_proj", "down_proj"],
        "layers_to_transform": [1],
    },
    "patterns": {
        "r": 8,
        "lora_alpha": 16,
        "target_modules": ["k_proj", "o_proj", "gate_proj"],
        "rank_pattern": {"k_proj": 3, "^model.layers.0.mlp.gate_proj": 13},
        "alpha_pattern": {r"layers\.1\..*o_proj": 40},
    },
}


def _base(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def write(base, folder, kind="all", seed=0, spread=0.1, **changes):
    import peft
    import torch

    torch.manual_seed(seed)
    model = peft.get_peft_model(_base(base), peft.LoraConfig(**KINDS[kind] | changes))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, spread)
    model.save_pretrained(folder)
    return folder


def write_each(base, root, **options):
    return {kind: write(base, root / kind, kind, n, **options) for n, kind in enumerate(KINDS)}


@cache
def oracle(base, adapter):
    import peft

    return (peft.PeftModel.from_pretrained(_base(base), adapter) if adapter else _base(base)).eval()


def logits(base, adapter, ids):
    import torch

    with torch.no_grad():
        return oracle(base, adapter)(torch.tensor([ids])).logits[0].numpy()


def choices(base, adapter, ids, answer):
    """Its likeliest token at each place in `answer`: equal only if that is its greedy answer."""
    return logits(base, adapter, ids + answer)[len(ids) - 1 : -1].argmax(1).tolist()
