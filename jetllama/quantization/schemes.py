"""The schemes in which weights can be quantized. It imports no JAX, since flags list them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

BLOCK = 32


@dataclass(frozen=True)
class Scheme:
    """A weight is `element * scale + offset`, with the scale and offset of its row or its block."""

    name: str  # As flags and manifests spell it.
    element: str  # A NumPy type's name, or "uint4".
    bits: int
    block: int | None = None  # How many weights share a scale. With None, a whole row does.
    has_offsets: bool = False
    scale_type: str = "float32"  # The dtype of the scales and the offsets.
    # If the elements need fewer than `bits`, a backend may drop the rest.
    used_bits: int | None = None
    only_experts: bool = False  # Whether the rest of such a model is unquantized.

    @property
    def is_integer(self) -> bool:
        return self.element in ("int8", "uint4")


INT8_PER_CHANNEL = Scheme("int8_per_channel", "int8", bits=8)
INT8_BLOCKWISE = Scheme("int8_blockwise", "int8", bits=8, block=BLOCK, scale_type="bfloat16")
INT4_BLOCKWISE = Scheme(
    "int4_blockwise", "uint4", bits=4, block=BLOCK, has_offsets=True, scale_type="bfloat16"
)
FP8_E4M3 = Scheme("fp8_e4m3", "float8_e4m3fn", bits=8)
FP8_E5M2 = Scheme("fp8_e5m2", "float8_e5m2", bits=8)

# These hold other tools' quantized weights without loss. Users do not choose them.
INT8_BLOCKS_F16 = replace(INT8_BLOCKWISE, name="int8_blocks_f16", scale_type="float16")
INT5_BLOCKS_F16 = replace(INT8_BLOCKS_F16, name="int5_blocks_f16", used_bits=5)
INT4_BLOCKS_F16 = replace(INT4_BLOCKWISE, name="int4_blocks_f16", scale_type="float16")
FP8_BLOCKS = replace(FP8_E4M3, name="fp8_blocks_f32", block=BLOCK)
MXFP4 = Scheme(
    "mxfp4", "float4_e2m1fn", bits=4, block=BLOCK, scale_type="bfloat16", only_experts=True
)

DEFAULT_SCHEME = INT8_PER_CHANNEL
SCHEMES = {
    scheme.name: scheme
    for scheme in (INT8_PER_CHANNEL, INT8_BLOCKWISE, INT4_BLOCKWISE, FP8_E4M3, FP8_E5M2)
}
STORED_SCHEMES = SCHEMES | {
    scheme.name: scheme
    for scheme in (INT8_BLOCKS_F16, INT5_BLOCKS_F16, INT4_BLOCKS_F16, FP8_BLOCKS, MXFP4)
}


def scheme_named(name: str | None) -> Scheme | None:
    """Looks up a scheme by its name. None stands for unquantized weights."""
    return None if name is None else STORED_SCHEMES[name]


class Format(NamedTuple):
    """How one tensor is stored. Matrices can be fused into one matmul only if this is equal."""

    scheme: Scheme | None = None
    # A digest of the column permutation (act-order), or None if the columns are in order.
    order: str | None = None


Formats = Mapping[str, Format]  # Each tensor's format, by its name.
