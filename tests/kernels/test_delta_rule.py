"""The gated delta rule of each backend, against that of `transformers`."""

from array import array
from dataclasses import dataclass

import jax
import numpy as np
import pytest

from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.delta_rule import DeltaRule, DeltaShape
from jetllama.kernels.portable.backend import PortableBackend
from jetllama.kernels.select import select_backend
from jetllama.step import Span
from tests.kernels import cases

F32 = np.dtype("float32")
PAGE = 16
SHAPES = [DeltaShape(2, key_dim=10, value_dim=7, taps=3), DeltaShape(1, 16, 70, taps=4)]
BACKENDS = {
    "cpu": lambda: select_backend("cpu", F32, False),
    "portable": lambda: PortableBackend(F32),
}


@dataclass
class Case:
    """Sequences that hold `before` tokens, and add `added` more in one batch."""

    shape: DeltaShape
    key_heads: int
    before: list[int]
    added: list[int]
    repeats: bool = False  # Whether all tokens are the same, and nothing decays.

    def __post_init__(self):
        rng = np.random.default_rng(0)
        heads, channels = (
            self.key_heads * self.shape.group,
            self.key_heads * self.shape.head_channels,
        )
        convolution = rng.standard_normal((channels, self.shape.taps), F32)
        self.rule = DeltaRule(convolution, *rng.standard_normal((2, heads), F32), self.shape)
        lengths = np.add(self.before, self.added)
        self.inputs = [rng.standard_normal((n, channels + 2 * heads), F32) for n in lengths]
        for each in self.inputs if self.repeats else ():
            each[:] = np.concatenate([each[0, :channels], np.repeat([9, -20], heads)])

    def steps(self):
        """States that are all NaN, and (x, gates, rule, batch) for each of two steps."""
        width = max(map(len, self.inputs)) // PAGE + 1
        order = np.random.default_rng(0).permutation(len(self.inputs) * width)
        tables = [array("i", each) for each in order.reshape(-1, width)]
        steps = []
        for starts, counts in (([0] * len(tables), self.before), (self.before, self.added)):
            spans = [Span([0] * n, at + n, [table]) for at, n, table in zip(starts, counts, tables)]
            batch = Batch.pack(spans, sum(counts) + 3, len(spans) + 1, width, page_size=PAGE)
            rows = np.concatenate([x[at : at + n] for x, at, n in zip(self.inputs, starts, counts)])
            x, gates = np.split(np.pad(rows, [(0, 3), (0, 0)]), [len(self.rule.convolution)], 1)
            steps.append((x, gates, self.rule, batch))
        shape = self.shape.states(len(order), self.key_heads).values.shape
        return Pages(np.full(shape, np.nan, F32), None), steps

    def run(self, backend):
        states, steps = self.steps()
        for x, gates, rule, batch in steps:
            out, states = jax.jit(backend.delta_rule)(x, gates, rule, states, batch)
        assert not np.asarray(out[sum(self.added) :]).any(), "padding rows must come out as zeros"
        return out[: sum(self.added)]

    def expected(self):
        import torch
        from torch.nn.functional import conv1d, pad, silu, softplus
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

        shape, results = self.shape, []
        taps, log_rates, biases = map(torch.tensor, jax.tree.leaves(self.rule))
        for inputs, before in zip(self.inputs, self.before):
            x, b, a = torch.tensor(inputs).split([len(taps), len(biases), len(biases)], 1)
            x = silu(conv1d(pad(x.T, (shape.taps - 1, 0)), taps[:, None], groups=len(taps))).T
            q, k, v = x.tensor_split([n * self.key_heads * shape.key_dim for n in (1, 2)], 1)
            out, _ = torch_recurrent_gated_delta_rule(
                *(each.reshape(1, len(x), self.key_heads, -1) for each in (q, k)),
                v.reshape(1, len(x), len(biases), -1),
                g=(-log_rates.exp() * softplus(a + biases))[None],
                beta=b.sigmoid()[None],
                use_qk_l2norm_in_kernel=True,
            )
            results.append(out[0, before:].flatten(1).numpy())
        return np.concatenate(results)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize(
    ("shape", "repeats"), [(SHAPES[0], False), (SHAPES[1], False), (SHAPES[0], True)]
)
def test_any_mix_of_sequences_matches_transformers(name, shape, repeats):
    case = Case(shape, 2, [0, 0, 1, 16, 15, 70, 5], [1, 140, 1, 1, 2, 64, 0], repeats)
    assert cases.relative_error(case.run(BACKENDS[name]()), case.expected()) < 1e-4


def test_a_table_that_points_outside_the_states_is_refused():
    states, ((x, gates, rule, batch), _) = Case(SHAPES[0], 1, [3], [1]).steps()
    batch.table[0, 0] = len(states.values)
    with pytest.raises(Exception, match="outside the states"):
        jax.block_until_ready(BACKENDS["cpu"]().delta_rule(x, gates, rule, states, batch))
