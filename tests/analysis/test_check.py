import json
import os
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import pytest

from jetllama.analysis.check import model_case, run
from jetllama.analysis.check.attention_cases import AttentionCase
from jetllama.analysis.check.kernel_cases import kernel_cases
from jetllama.analysis.check.matmul_cases import ExpertsCase, LoraCase, MatmulCase
from jetllama.analysis.check.model_case import ModelCase
from jetllama.analysis.check.sizes import ACCELERATOR_SIZES, BFLOAT16, Sizes
from jetllama.analysis.check.timing import KernelCall, TimedProgram
from jetllama.analysis.chips import CHIPS
from jetllama.cli import check
from jetllama.cli.flags import OutputFlags
from jetllama.kernels.cpu import library
from jetllama.kernels.cpu.backend import CpuBackend
from jetllama.kernels.portable import attention as portable_attention
from jetllama.kernels.portable.backend import PortableBackend
from tests.processes import jetllama

TINY = Sizes(
    weight=(64, 96),
    decode=(1, 1),
    mixed=(1, 60),
    context=40,
    window=24,
    layers=2,
    portable_layers=1,
    launches=2,
)
MATMUL = MatmulCase(TINY, "int4_blockwise", rows=8)
ATTENTION = AttentionCase(TINY, 64, int8=True, mixed=True, window=TINY.window, softcap=2.0)


@pytest.fixture(autouse=True, scope="module")
def native():
    assert library.load(), "the native kernels did not build"


@pytest.mark.slow
def test_this_machine_passes(tmp_path):
    done = jetllama("check", "--json", env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)})
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    saved = tmp_path / "jetllama/check.json"
    assert json.loads(saved.read_text()) == report and str(saved) in done.stderr
    assert report["environment"]["packages"]["jax"] == jax.__version__
    assert (report["device"], report["passed"]) == ("cpu kernels on cpu", True)
    assert len({row["kernel"] for row in report["kernels"]}) == 51
    for row in report["kernels"]:
        assert row["error"] < 1e-2 and row["seconds"] > 0 and row["portable_seconds"] > 0
        assert row["floor_seconds"] is None
    assert [(row["tokens"], row["wrong_tokens"]) for row in report["models"]] == [(48, 0)] * 2


class ScaledMatmul(CpuBackend):
    def matmul(self, x, weight, precise=False):
        return super().matmul(x, weight, precise) * 1.02


def test_a_wrong_matmul_fails():
    assert run.check_kernel(MATMUL, CpuBackend(BFLOAT16), None).failure is None
    row = run.check_kernel(MATMUL, ScaledMatmul(BFLOAT16), None)
    assert row.error == pytest.approx(0.02, abs=0.005) and "must be under 0.01" in row.failure


class NextExpert(CpuBackend):
    def grouped_matmul(self, x, weights, experts):
        return super().grouped_matmul(x, weights, jnp.where(experts == 2, 3, experts))


class AdapterForAll(CpuBackend):
    def add_low_rank(self, y, x, factors, lora_slots):
        return super().add_low_rank(y, x, factors, jnp.maximum(lora_slots, 0))


@pytest.mark.parametrize(
    ("case", "wrong"),
    [
        (ExpertsCase(replace(TINY, weight=(512, 96)), "int8_blockwise", 64), NextExpert),
        (LoraCase(TINY, 8), AdapterForAll),
    ],
)
def test_a_wrong_expert_or_adapter_fails(case, wrong):
    assert run.check_kernel(case, CpuBackend(BFLOAT16), None).failure is None
    assert "the error is" in run.check_kernel(case, wrong(BFLOAT16), None).failure


def faulty_attention(spoil=lambda out: out, **options):
    """The CPU backend, with some options overridden or its result spoilt."""

    class Faulty(CpuBackend):
        def attend(self, *arguments, **asked):
            out, pages = super().attend(*arguments, **{**asked, **options})
            return spoil(out), pages

    return Faulty(BFLOAT16)


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        pytest.param(faulty_attention(window=TINY.window + 1), "the error is", id="wide window"),
        pytest.param(faulty_attention(softcap=None), "the error is", id="no cap"),
        pytest.param(faulty_attention(lambda x: x.at[0].mul(1.02)), "the error is", id="one token"),
        pytest.param(faulty_attention(lambda x: x.at[-1].set(1)), "the error is", id="padding"),
        pytest.param(faulty_attention(lambda x: x.at[0].set(jnp.nan)), "has NaN", id="NaN"),
        pytest.param(faulty_attention(lambda x: x[:1]), "shape is (1, 8, 64)", id="shape"),
    ],
)
def test_a_wrong_attention_fails(backend, reason):
    assert reason in run.check_kernel(ATTENTION, backend, None).failure


@pytest.mark.slow
def test_the_portable_backend_is_not_its_own_reference(monkeypatch):
    right = run.check_kernel(ATTENTION, PortableBackend(BFLOAT16), None)
    assert right.failure is None
    assert right.error < run.TOLERANCE / 2, "bfloat16 activations must leave a margin"
    attend = portable_attention.attend
    monkeypatch.setattr(
        portable_attention, "attend", lambda q, *rest, **options: attend(q * 1.1, *rest, **options)
    )
    assert "the error is" in run.check_kernel(ATTENTION, PortableBackend(BFLOAT16), None).failure


@dataclass(frozen=True)
class BoundsCheckedBackend(CpuBackend):
    """Has the TPU backend's `bounds_checks`, records it at each trace, and can be wrong."""

    bounds_checks: bool = False
    wrong_when: bool | None = None
    traces: list[bool] = field(default_factory=list, compare=False)

    def linear(self, *arguments, **options):
        self.traces.append(self.bounds_checks)
        out = super().linear(*arguments, **options)
        return -out if self.bounds_checks is self.wrong_when else out


@pytest.mark.parametrize(
    ("wrong_when", "traces", "failure"),
    [
        (None, [True, False], None),
        (True, [True], "with bounds checks on, the error is 2.0e+00, and must be under 0.01"),
        (False, [True, False], "the error is 2.0e+00, and must be under 0.01"),
    ],
)
def test_a_kernel_is_checked_with_bounds_checks_and_only_then_as_served(
    wrong_when, traces, failure
):
    backend = BoundsCheckedBackend(BFLOAT16, wrong_when=wrong_when)
    row = run.check_kernel(MATMUL, backend, None)
    assert (backend.traces, row.failure) == (traces, failure)
    assert (row.seconds is None) == (wrong_when is True)


def test_a_timed_program_really_makes_its_call_once_for_each_layer():
    program = TimedProgram(
        KernelCall(lambda x, state, _: (x @ x, state), jnp.ones((8, 8))), layers=3
    )
    assert program._step.as_text().count(" dot(") == 3


@pytest.mark.slow
def test_a_whole_model_passes_on_every_device_with_bounds_checks_and_without():
    backend = BoundsCheckedBackend(BFLOAT16)
    row = run.check_model(ModelCase(jax.devices(), quantized=True), backend)
    assert (row.model, row.failure) == ("whole model, int8, 8 device(s)", None)
    assert backend.traces[0] and not backend.traces[-1]


@pytest.mark.slow
def test_a_model_with_a_wrong_layer_fails_though_no_kernel_case_covers_it():
    class ReluGate(CpuBackend):
        def linear(self, *arrays, activation=None, **options):
            wrong = activation and activation._replace(name="relu")
            return super().linear(*arrays, activation=wrong, **options)

    row = run.check_model(ModelCase(jax.devices()[:1], quantized=False), ReluGate(BFLOAT16))
    assert "must be under 0.05" in row.failure


@pytest.mark.slow
def test_a_wrong_token_fails_though_the_logits_are_right(monkeypatch):
    generate = model_case._generate

    def with_one_poor_choice(runner, prompts):
        answers = generate(runner, prompts)
        answers[0].token_ids[-1] = list(answers[0].logprobs[-1].top)[-1]
        return answers

    monkeypatch.setattr(model_case, "_generate", with_one_poor_choice)
    row = run.check_model(ModelCase(jax.devices()[:1], quantized=False), CpuBackend(BFLOAT16))
    assert row.failure == "1 of 48 greedy tokens are not the reference's"


def test_a_kernel_that_raises_fails_its_rows_with_no_traceback(
    tmp_path, monkeypatch, capsys, caplog
):
    def refuse(_):
        raise RuntimeError("Mosaic failed to compile\nat length")

    monkeypatch.setattr(run, "find_devices", lambda: jax.devices()[:1])
    monkeypatch.setattr(run, "backend_for", lambda *_: faulty_attention(refuse))
    monkeypatch.setattr(run, "kernel_cases", lambda _: [ATTENTION, MATMUL])
    assert check.run(check.CheckFlags(str(tmp_path / "report.json")), OutputFlags()) == 1
    out = capsys.readouterr().out
    assert "1 of 4 agree" in out and "unknown" in out
    assert json.loads((tmp_path / "report.json").read_text())["passed"] is False
    assert out.count(": RuntimeError: Mosaic failed to compile\n") == 3
    assert not any(record.exc_info for record in caplog.records)


def test_the_table_puts_the_time_beside_the_floor(tmp_path, monkeypatch, capsys):
    row = run.KernelComparison(
        "matmul", 1e-3, seconds=3e-4, portable_seconds=9e-4, floor_seconds=2e-4
    )
    monkeypatch.setattr(run, "check", lambda: run.CheckReport("tpu kernels on TPU v4", [row], []))
    assert check.run(check.CheckFlags(str(tmp_path / "report.json")), OutputFlags()) == 0
    cells = capsys.readouterr().out.splitlines()[-1].replace("|", " ").split()
    assert cells == ["matmul", "1.0e-03", "0.300", "0.200", "1.5x", "0.900"]


def test_the_floor_is_the_longer_of_reading_and_multiplying():
    chip = run.chip_of("TPU v5 lite")
    few, many = (MatmulCase(TINY, None, rows) for rows in (8, 256))
    assert (
        run.check_kernel(few, PortableBackend(BFLOAT16), chip).floor_seconds == 64 * 96 * 2 / 819e9
    )
    assert many.work.seconds(chip) == 2 * 256 * 64 * 96 / 197e12


def test_attentions_floor_counts_only_what_the_window_sees():
    decode = AttentionCase(TINY, 64, int8=True, mixed=False)  # At positions 20 and 60.
    token_bytes, pair_flops = 2 * 2 * (64 + 4), 8 * 4 * 64
    assert decode.work == ((21 + 61) * token_bytes, (21 + 61) * pair_flops)
    windowed = replace(decode, mixed=True, window=24)  # The second sequence adds 60 tokens.
    assert windowed.work == ((21 + 23 + 60) * token_bytes, (21 + 60 * 24) * pair_flops)


def test_every_chip_is_known_by_its_device_kind_and_nothing_else_is():
    kinds = ["TPU v4", "TPU v5 lite", "TPU v5", "TPU v6 lite", "TPU7x", "NVIDIA H100 80GB HBM3"]
    assert [run.chip_of(kind) for kind in kinds] == list(CHIPS.values())
    assert [run.chip_of(kind) for kind in ("cpu", "NVIDIA H100", "TPU v4 lite")] == [None] * 3


def test_on_a_chip_each_attention_program_outlasts_a_launch():
    cases = [case for case in kernel_cases(ACCELERATOR_SIZES) if isinstance(case, AttentionCase)]
    shortest = min(case.work.seconds(CHIPS["v6e"]) for case in cases) * ACCELERATOR_SIZES.layers
    assert shortest > 100e-6
