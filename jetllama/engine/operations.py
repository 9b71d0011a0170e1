"""How each of a step's operations reaches the device.

The host that schedules packs each operation into a `PackedOperation`: a name, a size and arrays.
Every host then launches it, so `cluster.py` need not know one operation from another.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from jetllama.engine import page_programs, programs
from jetllama.engine.host_cache import HostCache
from jetllama.engine.layout import Layout, bucket_for
from jetllama.engine.sampling.sampler import IN_PROMPT, MASK_WORD_BITS, ONE_USE, SamplerState
from jetllama.kernels.batch import KVCache
from jetllama.models.decoder import Decoder
from jetllama.models.lora import adaptable_matmuls
from jetllama.models.tensors import Tensor
from jetllama.step import (
    NO_ADAPTER,
    CopyPage,
    EncodeTile,
    Factors,
    Forward,
    ForwardWithImages,
    LoadAdapter,
    LoadSlot,
    Operation,
    Pool,
    RestorePage,
    Sample,
    SavePage,
    pack_rows,
)

Lowering = Callable[[Layout, int], jax.stages.Lowered]
ONLY_SIZE = 0  # The size passed for a program that is compiled for only one shape.
OperationT = TypeVar("OperationT", bound=Operation)


class PackedOperation(NamedTuple):
    """One program to launch, with its arguments from the host."""

    operation: str  # The name of the operation's type.
    size: int
    arrays: list[NDArray[Any]]


@dataclass
class State:
    """The device's arrays between steps. Each program donates them and puts the new ones back."""

    kv_cache: KVCache
    hidden: jax.Array
    sampler: SamplerState
    lora_bank: list[jax.Array]  # The leaves of the LoRA bank.
    host_cache: HostCache
    tile_rows: jax.Array | None  # The embeddings of recent images, tile slot after tile slot.


class Launcher(ABC, Generic[OperationT]):
    """Packs and launches one type of operation."""

    operation: ClassVar[type]
    lowering: Lowering

    def __init__(self, layout: Layout, model: Decoder) -> None:
        self.layout = layout
        self.model = model

    def sizes(self) -> list[int]:
        """Every size that `pack` can choose. Warm-up compiles a program for each."""
        return [ONLY_SIZE]

    @abstractmethod
    def pack(self, operation: OperationT) -> tuple[int, list[NDArray[Any]]]:
        """The size of program that the operation needs, and its arguments from the host."""

    @abstractmethod
    def launch(self, program: Any, state: State, packed: PackedOperation) -> jax.Array | None:
        """Starts the program and updates `state`. Returns what the host will read, if anything."""


class _PageLauncher(Launcher[CopyPage | SavePage | RestorePage]):
    """Moves one page. A program's "size" is its cache group, and its argument is [from, to]."""

    def sizes(self) -> list[int]:
        """The groups that keep pages in the host's memory."""
        return [index for index, group in enumerate(self.layout.cache_groups) if group.host_pages]

    def pack(self, operation: CopyPage | SavePage | RestorePage) -> tuple[int, list[NDArray[Any]]]:
        group, source, target = operation
        return group, [np.array([source, target], np.int32)]

    def _layers(self, state: State, group: int) -> KVCache:
        return tuple(state.kv_cache[layer] for layer in self.layout.cache_groups[group].layers)

    def _replace_layers(self, state: State, group: int, layers: KVCache) -> None:
        new = dict(zip(self.layout.cache_groups[group].layers, layers))
        state.kv_cache = tuple(new.get(layer, old) for layer, old in enumerate(state.kv_cache))


class _CopyPageLauncher(_PageLauncher):
    operation = CopyPage
    lowering = staticmethod(page_programs.lower_copy_page)

    def sizes(self) -> list[int]:
        return list(range(len(self.layout.cache_groups)))

    def launch(self, program: Any, state: State, packed: PackedOperation) -> None:
        _, group, (pair,) = packed
        self._replace_layers(state, group, program(self._layers(state, group), pair))


class _SavePageLauncher(_PageLauncher):
    operation = SavePage
    lowering = staticmethod(page_programs.lower_read_page)

    def launch(self, program: Any, state: State, packed: PackedOperation) -> None:
        _, group, ((page, host_page),) = packed
        state.host_cache.save((group, int(host_page)), program(self._layers(state, group), page))


class _RestorePageLauncher(_PageLauncher):
    operation = RestorePage
    lowering = staticmethod(page_programs.lower_write_page)

    def __init__(self, layout: Layout, model: Decoder) -> None:
        super().__init__(layout, model)
        self._shapes = {group: page_programs.abstract_page(layout, group) for group in self.sizes()}

    def launch(self, program: Any, state: State, packed: PackedOperation) -> None:
        _, group, ((host_page, page),) = packed
        contents = state.host_cache.fetch((group, int(host_page)), self._shapes[group])
        self._replace_layers(state, group, program(self._layers(state, group), page, contents))


class _LoadSlotLauncher(Launcher[LoadSlot]):
    operation = LoadSlot
    lowering = staticmethod(programs.lower_load_slot)

    def pack(self, operation: LoadSlot) -> tuple[int, list[NDArray[Any]]]:
        vocab = self.layout.partition.vocab
        uses = np.bincount(np.array(operation.answer, int), minlength=vocab)
        counts = ONE_USE * uses.astype(np.int32)
        counts[operation.prompt] |= IN_PROMPT
        bias = np.zeros(vocab, np.float32)
        bias[list(operation.bias)] = list(operation.bias.values())
        return ONLY_SIZE, [np.array(operation.slot, np.int32), counts, bias]

    def launch(self, program: Any, state: State, packed: PackedOperation) -> None:
        state.sampler = program(state.sampler, *packed.arrays)


class _LoadAdapterLauncher(Launcher[LoadAdapter]):
    """Packs each tensor's two factors unsharded. Each host slices out its devices' shards."""

    operation = LoadAdapter
    lowering = staticmethod(programs.lower_load_adapter)

    def __init__(self, layout: Layout, model: Decoder) -> None:
        super().__init__(layout, model)
        self._matmuls = adaptable_matmuls(layout.model) if layout.lora_slots else []
        self._tensors = [tensor for projections in self._matmuls for tensor in projections]

    def sizes(self) -> list[int]:
        return [ONLY_SIZE] if self.layout.lora_slots else []

    def pack(self, operation: LoadAdapter) -> tuple[int, list[NDArray[Any]]]:
        arrays = [np.array(operation.lora_slot, np.int32)]
        for tensor in self._tensors:
            outputs, inputs = self.layout.model.shape(tensor.name)
            empty_factors = np.empty((0, inputs)), np.empty((outputs, 0))
            for factor in operation.adapter.factors.get(tensor.name, empty_factors):
                arrays.append(
                    np.ascontiguousarray(factor, self.layout.backend.dtype).view(np.uint8)
                )
        return ONLY_SIZE, arrays

    def launch(self, program: Any, state: State, packed: PackedOperation) -> None:
        lora_slot, *sent = packed.arrays
        arrays = (array.view(self.layout.backend.dtype) for array in sent)
        factors = {tensor: Factors(next(arrays), next(arrays)) for tensor in self._tensors}
        shape = programs.abstract_adapter(self.layout)

        def row(index: Any) -> NDArray[Any]:
            return self._device_row(factors, device=index[0].start or 0)

        adapter = jax.make_array_from_callback(shape.shape, shape.sharding, row)
        state.lora_bank = program(state.lora_bank, lora_slot, adapter)

    def _device_row(self, factors: dict[Tensor, Factors], device: int) -> NDArray[Any]:
        """The device's row of `abstract_adapter`."""
        pieces = []
        for projections, bank in zip(self._matmuls, self.layout.abstract_adapters):
            a, b = (np.zeros(leaf.shape[1:], leaf.dtype) for leaf in (bank.a, bank.b))
            own_columns = np.split(b, np.cumsum(bank.widths)[:-1], axis=1)
            for tensor, own_a, own_b in zip(projections, a, own_columns):
                outputs, inputs = self.layout.partition.index(tensor, device)
                rank = len(factors[tensor].a)
                own_a[:rank] = factors[tensor].a[:, inputs]
                own_b[:rank] = factors[tensor].b[outputs].T
            pieces += [a.ravel(), b.ravel()]
        return np.concatenate(pieces)[None]


class _EncodeTileLauncher(Launcher[EncodeTile]):
    operation = EncodeTile
    lowering = staticmethod(programs.lower_encode_tile)

    def sizes(self) -> list[int]:
        return [ONLY_SIZE] if self.layout.tile_slots else []

    def pack(self, operation: EncodeTile) -> tuple[int, list[NDArray[Any]]]:
        return ONLY_SIZE, [np.array(operation.tile_slot, np.int32), operation.pixels]

    def launch(self, program: Any, state: State, packed: PackedOperation) -> None:
        state.tile_rows = program(self.model.tower, state.tile_rows, *packed.arrays)


class _ForwardLauncher(Launcher[Forward]):
    operation: ClassVar[type] = Forward
    lowering: Lowering = staticmethod(programs.lower_forward)

    def __init__(self, layout: Layout, model: Decoder) -> None:
        super().__init__(layout, model)
        self._weights = jax.tree.leaves(model.replace(tower=None))

    def sizes(self) -> list[int]:
        return self.layout.token_buckets

    def pack(self, operation: Forward) -> tuple[int, list[NDArray[Any]]]:
        layout = self.layout
        tokens = sum([len(span.tokens) for span in operation.spans])
        size = bucket_for(self.sizes(), tokens)
        batch = layout.batch(operation.spans, size)
        if not layout.lora_slots:
            return size, [batch.buffer]
        lora_slots = [span.lora_slot for span in operation.spans for _ in span.tokens]
        return size, [batch.buffer, np.array(lora_slots + [NO_ADAPTER] * (size - tokens), np.int32)]

    def launch(self, program: Any, state: State, packed: PackedOperation) -> None:
        buffer, *lora_slots = packed.arrays
        adapters = (state.lora_bank, *lora_slots) if lora_slots else ()
        batch = self.layout.batch_in(buffer, packed.size)
        state.kv_cache, state.hidden = program(
            self._weights, state.kv_cache, state.hidden, state.sampler.last, batch, *adapters
        )


class _ForwardWithImagesLauncher(_ForwardLauncher):
    """It has only the largest size. Padding costs little beside the vision tower."""

    operation = ForwardWithImages
    lowering = staticmethod(programs.lower_forward_with_images)

    def sizes(self) -> list[int]:
        return self.layout.token_buckets[-1:] if self.layout.tile_slots else []

    def launch(self, program: Any, state: State, packed: PackedOperation) -> None:
        super().launch(lambda *usual: program(*usual, state.tile_rows), state, packed)


class _SampleLauncher(Launcher[Sample]):
    operation = Sample
    lowering = staticmethod(programs.lower_sample)

    def __init__(self, layout: Layout, model: Decoder) -> None:
        super().__init__(layout, model)
        self._mask_words = layout.partition.vocab // MASK_WORD_BITS
        self._blank_masks: dict[int, jax.Array] = {}

    def sizes(self) -> list[int]:
        return [] if self.model.pooler else self.layout.row_buckets

    def pack(self, operation: Sample) -> tuple[int, list[NDArray[Any]]]:
        size = bucket_for(self.layout.row_buckets, len(operation.rows))
        rows = pack_rows(operation.rows, size)
        if not operation.masks:
            return size, [rows]
        masks = np.zeros((size, self._mask_words), np.uint32)
        for row, mask in operation.masks.items():
            words = np.frombuffer(mask, np.uint32)[: self._mask_words]
            masks[row, : len(words)] = words
        return size, [rows, masks]

    def launch(self, program: Any, state: State, packed: PackedOperation) -> jax.Array:
        rows, *sent_masks = packed.arrays
        masks = sent_masks[0] if sent_masks else self._no_masks(packed.size)
        result: tuple[jax.Array, SamplerState] = program(
            self.model.head, state.hidden, rows, masks, state.sampler
        )
        output, state.sampler = result
        output.copy_to_host_async()
        return output

    def _no_masks(self, size: int) -> jax.Array:
        """Placeholder masks. They stay on the device, so that the usual step sends none."""
        if size not in self._blank_masks:
            words = np.zeros((size, self._mask_words), np.uint32)
            replicated = self.layout.array(words.shape, words.dtype).sharding
            self._blank_masks[size] = jax.make_array_from_callback(
                words.shape, replicated, words.__getitem__
            )
        return self._blank_masks[size]


class _PoolLauncher(Launcher[Pool]):
    operation = Pool
    lowering = staticmethod(programs.lower_pool)

    def sizes(self) -> list[int]:
        return self.layout.row_buckets if self.model.pooler else []

    def pack(self, operation: Pool) -> tuple[int, list[NDArray[Any]]]:
        size = bucket_for(self.layout.row_buckets, len(operation.rows))
        return size, [pack_rows(operation.rows, size)]

    def launch(self, program: Any, state: State, packed: PackedOperation) -> jax.Array:
        vectors: jax.Array = program(self.model.pooler, state.hidden, *packed.arrays)
        vectors.copy_to_host_async()
        return vectors


LAUNCHERS: tuple[type[Launcher[Any]], ...] = (
    _ForwardLauncher,
    _SampleLauncher,
    _PoolLauncher,
    _CopyPageLauncher,
    _SavePageLauncher,
    _RestorePageLauncher,
    _LoadSlotLauncher,
    _LoadAdapterLauncher,
    _EncodeTileLauncher,
    _ForwardWithImagesLauncher,
)
