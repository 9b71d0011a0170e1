"""What the scheduler and the engine say to each other. Nothing here knows of a device.

The scheduler fills in a `Step`. The engine launches its operations, in order, and answers with a
`StepOutput` that has an entry for each `Row`.
"""

import struct
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from jetllama.vision import Pixels

NO_TOKEN = -1  # What a row yields when none of its scores is a number.
NO_SLOT = -1  # The slot of a job that is not running, or of a row whose token need not be kept.
NO_TARGET = -1  # The target of a row whose token is to be chosen.
NO_ADAPTER = -1  # The LoRA slot of a span that runs on the base model.
NO_HIDDEN_STATE = -1  # Marks a row that only pads a batch to its compiled size.
FIRST_TILE_ROW = 1 << 25  # In a span, this plus n stands for row n of the encoded tiles.
TOP_CANDIDATES = 32  # How many of the likeliest tokens come with a row's logprob.
RAW_LOGPROBS, PROCESSED_LOGPROBS = 1, 2  # The values of `SamplingOptions.logprobs`, besides 0.
_GREEDY_BELOW = 1e-5  # Any lower temperature is greedy.
_LEAST_TOP_P = 1e-9  # Keeps the likeliest token.

PageTables = Sequence["array[int]"]  # A sequence's pages in order, for each cache group.
Slots = TypeVar("Slots", bound=Any)  # A slot's number, or an array of them.


def fed_from(slot: Slots) -> Slots:
    """Stands in a span for the token last chosen for `slot`, which the host may not have read.

    Stand-ins are negative, so no token id is one. Applied to a stand-in, this gives back the slot.
    """
    return cast(Slots, -1 - slot)


class Span(NamedTuple):
    """The tokens that one sequence adds in a step. They are its last, and end at `length`."""

    tokens: Sequence[int]
    length: int
    tables: PageTables
    lora_slot: int = NO_ADAPTER  # One that `LoadAdapter` has filled.
    is_long: bool = False  # Whether it takes LongRoPE's frequencies for long sequences.


class SamplingOptions(NamedTuple):
    """How a token is chosen. On the device, each field is a column with an entry for each row."""

    seed_low: int = 0
    seed_high: int = 0
    top_k: int = 0  # 0 keeps all.
    logprobs: int = 0  # Which kind is wanted, if any.
    adjusted: int = False  # Whether the slot's penalties and bias apply.
    masked: int = False  # Whether the row comes with a mask of allowed tokens.
    temperature: float = 0.0  # 0 is greedy.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @classmethod
    def sampling(cls, temperature: float, top_k: int, top_p: float) -> "SamplingOptions":
        """Takes a user's values, with each way to say "greedy" or "keep all" made the same."""
        if temperature < _GREEDY_BELOW:
            return cls()
        return cls(temperature=temperature, top_k=max(top_k, 0), top_p=max(top_p, _LEAST_TOP_P))

    def pack(self) -> bytes:
        """One `OPTIONS_DTYPE` record. A job packs its options once, for all of its rows."""
        return np.array(tuple(self), OPTIONS_DTYPE).tobytes()


# A 32-bit word for each field. Integers are unsigned, since a seed uses every bit.
OPTIONS_DTYPE = np.dtype(
    [
        (name, np.float32 if kind is float else np.uint32)
        for name, kind in SamplingOptions.__annotations__.items()
    ]
)


class Row(NamedTuple):
    """One token to choose, or to score."""

    hidden: int  # Which of the step's tokens it follows, counted over all the spans.
    position: int = 0  # With the seed, this fixes the noise, whatever else is in the batch.
    slot: int = NO_SLOT  # Where the device keeps the choice, for the next step.
    target: int = NO_TARGET  # A token that is given, so that only its logprob is wanted.
    options: bytes = SamplingOptions().pack()


HEADER_WORDS = Row._fields.index("options")  # A packed row is these integers, then its options.
ROW_WORDS = HEADER_WORDS + len(SamplingOptions._fields)
_HEADER = struct.Struct(f"={HEADER_WORDS}i")
PADDING_ROW = Row(hidden=NO_HIDDEN_STATE)


def pack_rows(rows: Sequence[Row], size: int) -> NDArray[np.int32]:
    """The rows as words, [size, ROW_WORDS], padded at the end."""
    pack_header = _HEADER.pack
    padded = [*rows, *[PADDING_ROW] * (size - len(rows))]
    records = [
        pack_header(hidden, position, slot, target) + options
        for hidden, position, slot, target, options in padded
    ]
    return np.frombuffer(b"".join(records), np.int32).reshape(size, ROW_WORDS)


class CopyPage(NamedTuple):
    """Copies a shared page of the KV cache, for a sequence that is about to write to it."""

    group: int
    source: int
    target: int


class SavePage(NamedTuple):
    """Copies a page to the host's memory, before it is written over."""

    group: int
    page: int
    host_page: int


class RestorePage(NamedTuple):
    """Copies a page back from the host's memory."""

    group: int
    host_page: int
    page: int


class LoadSlot(NamedTuple):
    """Gives a slot what penalties and logit bias need to know of the job that now holds it."""

    slot: int
    prompt: Sequence[int]
    answer: Sequence[int]
    bias: Mapping[int, float]


class Factors(NamedTuple):
    """A low-rank change to a matrix [out, in], which becomes itself plus `b @ a`."""

    a: NDArray[Any]  # [rank, in]
    b: NDArray[Any]  # [out, rank], with the adapter's scale in it.


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter, in the host's memory."""

    name: str
    digest: bytes  # Cached pages are known by this hash of its factors, since a name can be reused.
    factors: Mapping[str, Factors]  # By the name of the tensor that they change.
    changes_tower: bool = False  # Whether it has factors for the vision tower, which are left out.

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes + b.nbytes for a, b in self.factors.values())


class LoadAdapter(NamedTuple):
    """Copies an adapter to one of the device's LoRA slots, over whatever was there."""

    lora_slot: int
    adapter: Adapter


class EncodeTile(NamedTuple):
    """Runs the vision tower, and keeps its rows in one of the device's tile slots."""

    tile_slot: int
    pixels: Pixels


class Forward(NamedTuple):
    """Runs the model, which writes the spans' pages and leaves a hidden state for each token."""

    spans: Sequence[Span]


class ForwardWithImages(Forward):
    """A `Forward` whose spans have rows of tiles. It is apart so that text pays nothing for them."""


class Sample(NamedTuple):
    """Chooses a token for each row, from the hidden states of the last `Forward`."""

    rows: Sequence[Row]
    masks: Mapping[int, bytes]  # By index into `rows`: a bit for each token, set if it is allowed.


class Pool(NamedTuple):
    """Takes the place of `Sample` in a model that embeds or scores: each row gives a vector."""

    rows: Sequence[Row]


Preparation = CopyPage | SavePage | RestorePage | LoadSlot | LoadAdapter | EncodeTile
Operation = Preparation | Forward | Sample | Pool


@dataclass
class Step:
    """One step's work, as the scheduler gathers it job by job."""

    spans: list[Span] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    masks: dict[int, bytes] = field(default_factory=dict)  # By index into `rows`.
    preparations: list[Preparation] = field(default_factory=list)  # Before the forward pass.
    pools: bool = False  # Whether its rows are pooled, and not sampled.
    has_images: bool = False

    def operations(self, most_rows: int) -> list[Operation]:
        """The operations in the order that they run, with up to `most_rows` rows in a `Sample`."""
        operations: list[Operation] = [*self.preparations]
        if self.spans:
            operations.append((ForwardWithImages if self.has_images else Forward)(self.spans))
        if self.pools:
            return [*operations, Pool(self.rows)]
        for start in range(0, len(self.rows), most_rows):
            end = start + most_rows
            masks = {row - start: mask for row, mask in self.masks.items() if start <= row < end}
            operations.append(Sample(self.rows[start:end], masks))
        return operations


class StepOutput(NamedTuple):
    """Each row's token. Raw logprobs come before penalties, masks, temperature and truncation."""

    tokens: NDArray[np.int32] | list[int]  # [rows]
    logprobs: NDArray[np.float32]  # [rows]
    top_tokens: NDArray[np.int32]  # [rows, TOP_CANDIDATES], best first
    top_logprobs: NDArray[np.float32]  # [rows, TOP_CANDIDATES]
    vectors: NDArray[np.float32] | None = None  # [rows, width]: all that a `Pool` gives.

    @classmethod
    def read_pooled(cls, parts: Sequence[Any]) -> "StepOutput":
        (vectors,) = parts
        nothing: Any = ()
        return cls([], nothing, nothing, nothing, np.asarray(vectors))

    @classmethod
    def unpack(cls, packed: Any) -> "StepOutput":
        """Waits for the device's one array: a row's token and top tokens, then their logprobs."""
        words = np.asarray(packed)
        tokens = words[:, : 1 + TOP_CANDIDATES]
        logprobs = words[:, 1 + TOP_CANDIDATES :].view(np.float32)
        return cls(tokens[:, 0], logprobs[:, 0], tokens[:, 1:], logprobs[:, 1:])

    @classmethod
    def read(cls, parts: Sequence[Any]) -> "StepOutput":
        """Joins the outputs of a step's `Sample`s. Tokens come as a list, which indexes faster."""
        output = cls.unpack(parts[0] if len(parts) == 1 else np.concatenate(parts))
        return output._replace(tokens=np.asarray(output.tokens).tolist())
