"""The native CPU backend. Weights and pages are stored as `dtype`; activations are float32."""

from array import array
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jetllama.kernels.activations import Activation
from jetllama.kernels.backend import Backend, LoraWeights, check_window_and_softcap
from jetllama.kernels.batch import PAGE_BITS, Batch, Pages
from jetllama.kernels.cpu import arena, packing
from jetllama.kernels.delta_rule import DeltaRule
from jetllama.quantization.array import Matrix
from jetllama.quantization.vectors import SCALE_BYTES
from jetllama.step import Span
from jetllama.util.arrays import ceil_div, round_up

_PAGE_SIZE = 16
# These mirror native/attention_tile.h. An FFI attribute cannot be None, so zero stands for "none".
_HEAD_MULTIPLE = 64  # kHeadMultiple
NO_WINDOW = 0  # kNoWindow
NO_SOFTCAP = 0.0  # kNoSoftcap
ACTIVATIONS = (None, "silu", "gelu", "gelu_tanh")  # Those that a matmul can apply: see rowwise.h.


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _or_empty(x: jax.Array | None, dtype: Any = jnp.float32) -> jax.Array:
    """An FFI argument cannot be None."""
    return jnp.zeros(0, dtype) if x is None else x


class CpuBackend(Backend):
    name: ClassVar[str] = "cpu"
    shares_the_host: ClassVar[bool] = True

    @property
    def activation_dtype(self) -> Any:
        return jnp.float32

    def page_size(self, sequences: int, length: int) -> int:
        return _PAGE_SIZE

    def page_shapes(self, pages: int, kv_heads: int, size: int, head_dim: int, int8: bool) -> Pages:
        dtype = jnp.int8 if int8 else PAGE_BITS.get(np.dtype(self.dtype), self.dtype)
        # Scales go inside the pages, because each array costs host time in every step.
        width = round_up(head_dim, _HEAD_MULTIPLE) + (SCALE_BYTES if int8 else 0)
        return Pages(jax.ShapeDtypeStruct((pages, kv_heads, 2, size * width), dtype), None)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        result = jax.ShapeDtypeStruct(shape, dtype)
        # The side effect keeps XLA from merging two such calls into one.
        return jax.ffi.ffi_call("jetllama_zeros", result, has_side_effect=True)()

    def pack(self, weight: Matrix) -> packing.PackedWeight:
        return packing.pack(weight)

    def end_packing(self) -> None:
        arena.end_chunk()

    def pack_stacked(self, parts: Sequence[Matrix]) -> packing.PackedWeight:
        return packing.pack(*parts)

    def matmul(
        self, x: jax.Array, weight: packing.PackedWeight, precise: bool = False
    ) -> jax.Array:
        return self.linear(x, weight, precise=precise)

    def linear(
        self,
        x: jax.Array,
        weight: packing.PackedWeight,
        bias: jax.Array | None = None,
        *,
        activation: Activation | None = None,
        precise: bool = False,
    ) -> jax.Array:
        if activation and activation.name not in ACTIVATIONS:
            x, activation = activation(x), None
        name, gated = activation or (None, False)
        assert x.shape[1] == weight.shape[1] * (2 if gated else 1), (x.shape, weight.shape)
        return jax.ffi.ffi_call("jetllama_matmul", _floats(len(x), weight.shape[0]))(
            x,
            weight.words,
            _or_empty(bias),
            format=packing.FORMATS.index(weight.format),
            terms=self._activation_terms(precise),
            activation=ACTIVATIONS.index(name),
            gated=gated,
        )

    def pack_experts(self, stacked: Matrix, count: int) -> packing.PackedWeight:
        return packing.pack_experts(stacked, count)

    def grouped_matmul(
        self, x: jax.Array, weights: packing.PackedWeight, experts: jax.Array
    ) -> jax.Array:
        assert x.shape[1] == weights.shape[1], (x.shape, weights.shape)
        return jax.ffi.ffi_call("jetllama_grouped_matmul", _floats(len(x), weights.shape[0]))(
            x,
            weights.words,
            experts,
            format=packing.FORMATS.index(weights.format),
            terms=self._activation_terms(precise=False),
        )

    def add_low_rank(
        self, y: jax.Array, x: jax.Array, factors: LoraWeights, lora_slots: jax.Array
    ) -> jax.Array:
        call = jax.ffi.ffi_call("jetllama_low_rank", _floats(*y.shape), input_output_aliases={0: 0})
        return call(
            y, x, factors.a, factors.b, lora_slots, widths=np.array(factors.widths, np.int64)
        )

    def _activation_terms(self, precise: bool) -> int:
        """The least bytes of precision for activations against integer weights; 0 keeps floats."""
        if self.dtype == jnp.float32:
            return 0
        return 2 if precise else 1

    def lookup(self, weight: packing.PackedWeight, ids: jax.Array) -> jax.Array:
        return jnp.asarray(packing.unpack_rows(weight, ids))

    def rms_norm(self, x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
        call = jax.ffi.ffi_call("jetllama_rms_norm", _floats(*x.shape))
        return call(x, gain, epsilon=np.float32(epsilon))

    def layer_norm(
        self,
        x: jax.Array,
        gain: jax.Array,
        bias: jax.Array | None,
        epsilon: float,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        call = jax.ffi.ffi_call("jetllama_layer_norm", _floats(*x.shape))
        return call(x, _or_empty(residual), gain, _or_empty(bias), epsilon=np.float32(epsilon))

    def row_sums(self, x: jax.Array) -> jax.Array:
        return jax.ffi.ffi_call("jetllama_row_sums", _floats(len(x), 1))(x)

    def swiglu(self, gate_and_up: jax.Array) -> jax.Array:
        rows, width = gate_and_up.shape
        return jax.ffi.ffi_call("jetllama_swiglu", _floats(rows, width // 2))(gate_and_up)

    def attend(
        self,
        qkv: jax.Array,
        rotation: jax.Array,
        pages: Pages,
        batch: Batch,
        *,
        window: int | None = None,
        softcap: float | None = None,
        chunk: int | None = None,
        sinks: jax.Array | None = None,
        writes: bool = True,
        ahead: jax.Array | None = None,
    ) -> tuple[jax.Array, Pages]:
        check_window_and_softcap(window, softcap)
        size, heads, head_dim = qkv.shape
        sinks, ahead = _or_empty(sinks), _or_empty(ahead, jnp.int32)
        inputs = (qkv, rotation, sinks, ahead, batch.starts, batch.lengths, batch.table)
        results = [_floats(size, heads - 2 * pages.values.shape[1], head_dim), pages.values]
        call = jax.ffi.ffi_call("jetllama_attend", results, input_output_aliases={len(inputs): 1})
        out, values = call(
            *inputs,
            pages.values,
            window=np.int64(NO_WINDOW if window is None else window),
            softcap=np.float32(NO_SOFTCAP if softcap is None else softcap),
            chunk=np.int64(NO_WINDOW if chunk is None else chunk),
            writes=writes,
        )
        return out, Pages(values, None)

    def attend_uncached(self, qkv: jax.Array) -> jax.Array:
        """The paged kernel does it, over float32 pages that last for this call alone."""
        size, heads, head_dim = qkv.shape
        table = array("i", range(ceil_div(size, _PAGE_SIZE)))
        batch = Batch.pack([Span([0] * size, size, [table])], size, 1, len(table))
        shapes = CpuBackend(np.dtype("float32")).page_shapes(
            len(table), heads // 3, _PAGE_SIZE, head_dim, int8=False
        )
        unturned = jnp.ones((size, head_dim)).at[:, head_dim // 2 :].set(0)
        pages = Pages(jnp.zeros(shapes.values.shape), None)
        out, _ = self.attend(qkv, unturned, pages, batch, ahead=jnp.arange(size)[::-1])
        return out

    def delta_rule(
        self, x: jax.Array, gates: jax.Array, rule: DeltaRule, states: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        shape = rule.shape
        inputs: tuple[Any, ...] = (x, gates, rule.convolution.T, rule.log_rates, rule.step_biases)
        inputs += (batch.starts, batch.lengths, batch.table)
        results = [_floats(len(x), len(rule.log_rates) * shape.value_dim), states.values]
        call = jax.ffi.ffi_call(
            "jetllama_delta_rule", results, input_output_aliases={len(inputs): 1}
        )
        out, values = call(
            *inputs,
            states.values,
            key_dim=np.int64(shape.key_dim),
            page_size=np.int64(batch.page_size),
        )
        return out, Pages(values, None)
