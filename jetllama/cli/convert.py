"""`jetllama convert`."""

import logging
import sys
from dataclasses import dataclass, replace

from jetllama.api.config import EngineConfig
from jetllama.errors import ConfigError
from jetllama.quantization.schemes import SCHEMES
from jetllama.util.files import open_folder
from jetllama.util.options import check_options, option, same_option


@dataclass(frozen=True)
class ConvertFlags:
    input_checkpoint_dir: str | None = option(None, "A folder, gs:// path or Hugging Face Hub id.")
    output_checkpoint_dir: str | None = option(None, "A folder or gs:// path.")
    overwrite: bool = option(False, "Replace the checkpoint that is already there.")
    tokenizer_path: str | None = same_option(EngineConfig, "tokenizer_path")
    model: str | None = same_option(EngineConfig, "model")
    size: str | None = same_option(EngineConfig, "size")
    quantize_weights: bool | None = same_option(EngineConfig, "quantize_weights")
    quantize_type: str | None = same_option(EngineConfig, "quantize_type")
    revision: str | None = same_option(EngineConfig, "revision")
    chat_template: str | None = same_option(EngineConfig, "chat_template")
    lora: str | None = option(None, "A LoRA adapter to merge into the weights.")
    calibration_text: str | None = option(
        None, "Text or conversations by which to round int4 or int8 weights more accurately."
    )

    def __post_init__(self) -> None:
        check_options(self)


GROUPS = (ConvertFlags,)


def _check_calibration(scheme: str | None, stored: str | None) -> None:
    if stored:
        raise ConfigError(f"the checkpoint is already {stored}; calibrate the unquantized one")
    integers = [name for name, each in SCHEMES.items() if each.is_integer]
    if scheme not in integers:
        raise ConfigError(f"--calibration_text needs a --quantize_type of {', '.join(integers)}")


def run(flags: ConvertFlags) -> None:
    if not (flags.input_checkpoint_dir and flags.output_checkpoint_dir):
        raise ConfigError("give both --input_checkpoint_dir and --output_checkpoint_dir")
    from jetllama.checkpoint_convert.calibration import Calibration
    from jetllama.checkpoint_convert.convert import convert
    from jetllama.checkpoint_convert.merged import MergedCheckpoint
    from jetllama.checkpoint_convert.readers.peft import PeftAdapter
    from jetllama.cli.calibration_text import calibration_windows
    from jetllama.engine.devices import stay_on_cpu
    from jetllama.engine.loading.memory import gib
    from jetllama.engine.loading.model_loader import ModelLoader

    stay_on_cpu()
    # Each of Orbax's threads would report a failed write again, with a traceback of its own.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    sys.unraisablehook = lambda _: None
    shared = {name: value for name, value in vars(flags).items() if hasattr(EngineConfig, name)}
    del shared["lora"]  # The engine's `lora` serves adapters without merging them.
    config = EngineConfig(flags.input_checkpoint_dir, **shared)
    loader = ModelLoader.open(config)
    if flags.lora:
        loader = loader.merging(PeftAdapter(open_folder(flags.lora)))
    if isinstance(loader.checkpoint, MergedCheckpoint) and not config.scheme(None):
        loader = replace(loader, checkpoint=loader.checkpoint.in_stored_dtypes())
    checkpoint = loader.checkpoint
    target = flags.output_checkpoint_dir
    scheme = loader.config.scheme(checkpoint.scheme)
    origin = checkpoint.origin or open_folder(flags.input_checkpoint_dir).location
    tokenizer = loader.tokenizer()
    windows = None
    if flags.calibration_text:
        _check_calibration(scheme, checkpoint.scheme)
        windows = calibration_windows(flags.calibration_text, tokenizer, checkpoint.config)
    checkpoint.open_weights()
    formats = loader.formats()
    sizes = convert(
        checkpoint,
        tokenizer,
        formats=formats,
        weights=Calibration(checkpoint, formats, windows).weights() if windows else None,
        tokenizer_path=loader.config.tokenizer_path,
        scheme=scheme,
        origin=origin,
        location=target,
        overwrite=flags.overwrite,
    )
    print(
        f"Wrote {target} ({scheme or 'unquantized'}): {gib(sizes.before)} before, {gib(sizes.after)} after"
    )
