"""`jetllama list`."""

from jetllama.cli.flags import OutputFlags

GROUPS = (OutputFlags,)


def run(output: OutputFlags) -> None:
    from jetllama.models.families import FAMILIES
    from jetllama.models.presets import PRESETS

    presets = {model: list(sizes) for model, sizes in PRESETS.items()}
    title = (
        f"Families, by the model_type in config.json: {', '.join(FAMILIES)}.\n\n"
        "Presets, for --random_weights and `jetllama plan`:"
    )
    rows = [("--model", "--size"), *((model, ", ".join(sizes)) for model, sizes in presets.items())]
    output.show({"families": list(FAMILIES), "presets": presets}, title, rows)
