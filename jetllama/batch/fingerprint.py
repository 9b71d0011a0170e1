"""Names the model that gives a run's answers, so that another's never join them."""

import hashlib

from jetllama.api.config import EngineConfig
from jetllama.checkpoint_convert.readers.peft import PeftAdapter
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.util.files import open_folder


def model_fingerprint(config: EngineConfig) -> str:
    """It stays the same if the checkpoint is moved, or is run on other devices or in other batches."""
    loader = ModelLoader.open(config)
    checkpoint = loader.checkpoint
    adapters = {
        name: PeftAdapter(open_folder(path)).read(name, checkpoint.config, "float32", None).digest
        for name, path in sorted(config.adapter_paths().items())
    }
    described = (
        checkpoint.checksum(),
        config.scheme(checkpoint.scheme),
        config.quantize_kv_cache,
        loader.tokenizer().chat_template,
        adapters,
        *sorted(config.template_values().items()),
    )
    return hashlib.blake2b(repr(described).encode(), digest_size=8).hexdigest()
