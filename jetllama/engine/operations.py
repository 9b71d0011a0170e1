"""How each of a step's operations reaches the device.

The host that schedules packs an operation into a `Call`, which is only a name, a size and arrays.
Every host then launches that same call, so `cluster.py` need not know one operation from another.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from jetllama.engine import programs
from jetllama.engine.layout import Layout, bucket_for
from jetllama.engine.sampling import IN_PROMPT, MASK_WORD_BITS, ONE_USE, SamplerState
from jetllama.kernels.batch import Batch, Pool
from jetllama.models.decoder import Decoder
from jetllama.step import CopyPage, Forward, LoadSlot, Operation, Sample, pack_rows

Lowering = Callable[[Layout, int], jax.stages.Lowered]
ONLY_SIZE = 0  # Of a program that is compiled for one shape.
OperationT = TypeVar("OperationT", bound=Operation)


class Call(NamedTuple):
    """One program to launch, with its arguments from the host."""

    operation: str  # The name of the operation's type.
    size: int
    arrays: list[NDArray[Any]]


@dataclass
class State:
    """What lives on the device between steps. Each call donates it and puts the new one back."""

    pool: Pool
    hidden: jax.Array
    sampler: SamplerState


class Launcher(ABC, Generic[OperationT]):
    """All that the engine knows of one type of operation."""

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
    def launch(self, program: Any, state: State, call: Call) -> jax.Array | None:
        """Starts the program and updates `state`. Returns what the host will read, if anything."""


class _CopyPageLauncher(Launcher[CopyPage]):
    operation = CopyPage
    lowering = staticmethod(programs.lower_copy_page)

    def pack(self, operation: CopyPage) -> tuple[int, list[NDArray[Any]]]:
        return ONLY_SIZE, [np.array([operation.source, operation.target], np.int32)]

    def launch(self, program: Any, state: State, call: Call) -> None:
        state.pool = program(state.pool, *call.arrays)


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

    def launch(self, program: Any, state: State, call: Call) -> None:
        state.sampler = program(state.sampler, *call.arrays)


class _ForwardLauncher(Launcher[Forward]):
    operation = Forward
    lowering = staticmethod(programs.lower_forward)

    def __init__(self, layout: Layout, model: Decoder) -> None:
        super().__init__(layout, model)
        self._weights = jax.tree.leaves(model)

    def sizes(self) -> list[int]:
        return self.layout.token_buckets

    def pack(self, operation: Forward) -> tuple[int, list[NDArray[Any]]]:
        layout = self.layout
        tokens = sum([len(span.tokens) for span in operation.spans])
        size = bucket_for(layout.token_buckets, tokens)
        batch = Batch.pack(operation.spans, size, min(size, layout.sequences), layout.table_width)
        return size, [batch.buffer]

    def launch(self, program: Any, state: State, call: Call) -> None:
        (buffer,) = call.arrays
        batch = Batch(buffer, call.size, min(call.size, self.layout.sequences))
        state.pool, state.hidden = program(
            self._weights, state.pool, state.hidden, state.sampler.last, batch
        )


class _SampleLauncher(Launcher[Sample]):
    operation = Sample
    lowering = staticmethod(programs.lower_sample)

    def __init__(self, layout: Layout, model: Decoder) -> None:
        super().__init__(layout, model)
        self._mask_words = layout.partition.vocab // MASK_WORD_BITS
        self._blank_masks: dict[int, jax.Array] = {}

    def sizes(self) -> list[int]:
        return self.layout.row_buckets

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

    def launch(self, program: Any, state: State, call: Call) -> jax.Array:
        rows, *sent_masks = call.arrays
        masks = sent_masks[0] if sent_masks else self._no_masks(call.size)
        result: tuple[jax.Array, SamplerState] = program(
            self.model.head, state.hidden, rows, masks, state.sampler
        )
        output, state.sampler = result
        output.copy_to_host_async()
        return output

    def _no_masks(self, size: int) -> jax.Array:
        """Masks that no row reads. They stay on the device, so that the usual step sends none."""
        if size not in self._blank_masks:
            words = np.zeros((size, self._mask_words), np.uint32)
            everywhere = self.layout.array(words.shape, words.dtype).sharding
            self._blank_masks[size] = jax.make_array_from_callback(
                words.shape, everywhere, words.__getitem__
            )
        return self._blank_masks[size]


LAUNCHERS: tuple[type[Launcher[Any]], ...] = (
    _ForwardLauncher,
    _SampleLauncher,
    _CopyPageLauncher,
    _LoadSlotLauncher,
)
