"""From a config to a model on its devices. Whatever can be refused is, before the weights are read."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from jetllama.api.config import DEFAULT_CHECKPOINT, EngineConfig
from jetllama.checkpoint_convert.checkpoint import Checkpoint, RandomCheckpoint
from jetllama.checkpoint_convert.formats import is_adapter, locate, open_checkpoint
from jetllama.checkpoint_convert.merged import MergedCheckpoint
from jetllama.checkpoint_convert.placement import load_model
from jetllama.checkpoint_convert.readers.peft import PeftAdapter
from jetllama.engine.compile_cache import use_compile_cache
from jetllama.engine.devices import find_devices, memory_per_device
from jetllama.engine.dtypes import choose_dtype
from jetllama.engine.layout import Layout
from jetllama.engine.loading import memory, offloading
from jetllama.engine.loading.draft import check_same_vocabulary, draft_config
from jetllama.engine.loading.prefix_queues import Role
from jetllama.engine.profiler import Profiler
from jetllama.engine.runner import Runner
from jetllama.engine.self_test.run import Failures, with_proven_kernels
from jetllama.errors import ConfigError, flag
from jetllama.models.presets import check_preset, find_preset
from jetllama.quantization.schemes import Formats
from jetllama.tokenization.loading import has_tokenizer, load_tokenizer, read_template
from jetllama.tokenization.tokenizer import ByteTokenizer, Tokenizer

logger = logging.getLogger(__name__)


def _base_of(adapter: PeftAdapter) -> Checkpoint:
    settings = adapter.settings
    try:
        return open_checkpoint(*locate(settings.base_model_name_or_path, settings.revision))
    except ConfigError as error:
        raise ConfigError(
            f"{adapter.folder.location} is an adapter for {settings.base_model_name_or_path:.100}, "
            f"which cannot be opened ({error}); give the base as the checkpoint, and the adapter "
            f"with {flag('lora')}"
        ) from error


@dataclass(frozen=True)
class ModelLoader:
    """A checkpoint that has been opened and checked, but not yet read."""

    config: EngineConfig
    checkpoint: Checkpoint

    @classmethod
    def open(cls, config: EngineConfig) -> "ModelLoader":
        path = config.checkpoint_path
        if config.random_weights and path is None and (config.model or config.size):
            return cls(config, RandomCheckpoint(find_preset(config.model, config.size)))
        folder, gguf_name = locate(DEFAULT_CHECKPOINT if path is None else path, config.revision)
        if gguf_name is None and is_adapter(folder):
            adapter = PeftAdapter(folder)
            return cls(config, _base_of(adapter)).merging(adapter)
        checkpoint = open_checkpoint(folder, gguf_name)
        check_preset(checkpoint.config, config.model, config.size)
        if config.random_weights:
            checkpoint = RandomCheckpoint(
                checkpoint.config, checkpoint.side_files, checkpoint.dtype
            )
        return cls(config, checkpoint)

    def merging(self, adapter: PeftAdapter) -> "ModelLoader":
        """A loader that merges the adapter into the weights, and takes its tokenizer if it has one."""
        config = self.config
        check_preset(self.checkpoint.config, config.model, config.size)
        if not config.tokenizer_path and has_tokenizer(adapter.folder):
            config = replace(config, tokenizer_path=adapter.folder.location)
        return ModelLoader(config, MergedCheckpoint(self.checkpoint, adapter))

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = self._own_tokenizer()
        if self.config.chat_template:
            tokenizer.chat_template = read_template(self.config.chat_template)
            tokenizer.tool_template = None
        return tokenizer

    def _own_tokenizer(self) -> Tokenizer:
        """A fine-tune may add tokens that the model has no row for. A prompt that uses one is refused."""
        vocab, folder = self.checkpoint.config.vocab, self.checkpoint.side_files
        if folder is None and not self.config.tokenizer_path:
            return ByteTokenizer(vocab)
        tokenizer = load_tokenizer(folder, self.config.tokenizer_path)
        foreign = len(tokenizer.pieces) < vocab // 2 and not self.config.random_weights
        added = {*tokenizer.added.values(), *tokenizer.specials.values()}
        if foreign or not added.issuperset(range(vocab, len(tokenizer.pieces))):
            raise ConfigError(
                f"the tokenizer has {len(tokenizer.pieces)} tokens but the model has {vocab}; "
                f"set {flag('tokenizer_path')} to the one that came with the model"
            )
        return tokenizer

    def formats(self) -> Formats:
        scheme = self.config.scheme(self.checkpoint.scheme)
        return self.checkpoint.formats(scheme, quantize_all=bool(self.config.quantize_weights))

    def dtype(self, platform: str) -> str:
        checkpoint = self.checkpoint
        quantized = bool(self.config.scheme(checkpoint.scheme))
        return choose_dtype(
            self.config, checkpoint.config.family, platform, checkpoint.dtype, quantized
        )

    @cached_property
    def _draft_checkpoint(self) -> Checkpoint:
        draft = ModelLoader.open(EngineConfig(self.config.draft_checkpoint_path))
        draft.checkpoint.config.check_generates("drafting")
        if draft.checkpoint.config.is_recurrent:
            raise ConfigError(
                f"{flag('draft_checkpoint_path')} has recurrent layers, which cannot take back "
                "a wrong draft; give another model"
            )
        if self.config.random_weights:
            return RandomCheckpoint(draft.checkpoint.config)
        check_same_vocabulary(self.tokenizer(), draft.tokenizer())
        draft.checkpoint.open_weights()
        return draft.checkpoint

    def draft(self, large: Layout) -> tuple["ModelLoader", Layout]:
        """The draft model, on as many of the large one's devices as it can use."""
        checkpoint = self._draft_checkpoint
        loader = ModelLoader(draft_config(self.config, large, checkpoint), checkpoint)
        return loader, loader.planner(list(large.mesh.devices.flat))(loader.config)

    def planner(self, devices: list[Any], role: Role | None = None) -> memory.Planner:
        def plan(config: EngineConfig) -> Layout:
            checkpoint = self.checkpoint
            imported = replace(self, config=config).formats() if checkpoint.scheme else None
            layout = Layout.of(
                replace(config, max_images=0) if role else config,  # JetStream sends only text.
                checkpoint.config,
                checkpoint.scheme,
                devices,
                imported=imported,
                stored_dtype=checkpoint.dtype,
            )
            if config.draft_checkpoint_path:
                layout = replace(layout, draft_bytes=self.draft(layout)[1].total_bytes)
            if role is None:
                return replace(layout, host_pages=offloading.host_pages(config, layout))
            queued = role.queued_prefixes(layout.sequences)
            return replace(layout, queued_prefixes=queued, has_fixed_slots=True)

        return plan

    def layout(self, devices: list[Any] | None = None, role: Role | None = None) -> Layout:
        """A layout that fits in memory. Under JetStream's orchestrator, give the `role` of the devices."""
        offloading.check_fits_this_host(self.config)
        if role is not None:
            self.checkpoint.config.check_generates("JetStream's Engine")
        plan = self.planner(devices or find_devices(), role)
        mesh = plan(self.config).mesh
        room = memory_per_device(list(mesh.devices.flat), self.config.data_parallel)
        if room is None:
            logger.warning(
                "The device does not report its memory, so the cache is not fitted to it; if it "
                f"runs out, lower {flag('batch_size')} or {flag('cache_tokens')}"
            )
        layout = memory.fit(self.config, plan, room, whole=role is not None)
        self.checkpoint.open_weights()  # Only now, so that a refusal costs no download.
        opened = plan(self.config)
        what_files_may_correct = attrgetter("model", "formats", "backend")
        if what_files_may_correct(opened) != what_files_may_correct(layout):
            layout = memory.fit(self.config, plan, room, whole=role is not None)
        self._log_cuts(layout, wanted=opened)
        return layout

    def _log_cuts(self, layout: Layout, wanted: Layout) -> None:
        """Logs one line, if sequences are shorter than the model's or the cache is smaller than asked."""
        tokens = layout.pages * layout.page_size
        pooling = layout.model.pooling
        own_length = (pooling and pooling.max_length) or layout.model.max_length
        if self.config.max_cache_length is None and layout.length < own_length:
            logger.warning(
                "Sequences are cut to %d tokens, from the model's %d, by the size of the cache; "
                f"{flag('max_cache_length')} sets their length",
                layout.length,
                own_length,
            )
        elif layout.pages < wanted.pages:
            logger.warning(
                "Memory allows a cache of %d tokens, short of %d; when it fills, the newest "
                "requests wait and are recomputed",
                tokens,
                wanted.pages * wanted.page_size,
            )

    def load(self, layout: Layout, gather: Callable[[Failures], Failures] | None = None) -> Runner:
        """Tests the kernels, and reads the weights. The runner's layout says which kernels passed.

        On several hosts, `gather` takes this host's failed kernels and returns every host's.
        """
        use_compile_cache(self.config.compile_cache_dir)
        layout = with_proven_kernels(layout, gather)
        profiler = Profiler(self.config.profile_dir) if self.config.profile_dir else None
        logger.info(
            "%s kernels on %d device(s), each with weights %s (%s), cache %s, working memory %s",
            layout.backend.name,
            layout.partition.devices,
            memory.gib(layout.weight_bytes),
            layout.scheme or layout.backend.dtype.name,
            memory.gib(layout.cache_bytes),
            memory.gib(layout.working_bytes + layout.prefix_bytes),
        )
        if layout.host_pages:
            size = layout.host_pages * offloading.bytes_per_host_page(layout)
            logger.info("Evicted prefixes may take %s of the host's memory", memory.gib(size))
        started_at = time.monotonic()
        self.checkpoint.quantizing_seconds = 0.0
        model = load_model(
            self.checkpoint, layout.partition, layout.mesh, layout.backend, layout.formats
        )
        runner = Runner(layout, model, profiler)
        runner.load_seconds = time.monotonic() - started_at
        quantizing = self.checkpoint.quantizing_seconds
        share = f", {quantizing:.1f} s of it quantizing" if quantizing else ""
        logger.info("Loaded the weights in %.1f s%s", runner.load_seconds, share)
        return runner
