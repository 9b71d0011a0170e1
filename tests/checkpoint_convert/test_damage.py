"""A damaged checkpoint is refused, and never gives other numbers."""

import jax
import numpy as np
import pytest

from jetllama import ConfigError
from jetllama.checkpoint_convert import convert as writer
from jetllama.engine.loading.model_loader import ModelLoader
from tests import checkpoints as ck
from tests.converting import convert


@pytest.fixture
def stored(tiny, tmp_path, monkeypatch):
    """A checkpoint stored in small chunks, so that a tensor has several along each axis."""
    monkeypatch.setattr(writer, "_CHUNK_BYTES", 4096)
    return convert(tiny, tmp_path, quantize_type="int4_blockwise")


def contents(folder):
    """Everything that an engine reads from a checkpoint."""
    loader = ModelLoader.open(ck.small_config(folder))
    checkpoint, tokenizer = loader.checkpoint, loader.tokenizer()
    tensors = [checkpoint.read(name, checkpoint.whole(name)) for name in checkpoint.config.tensors]
    weights = [(leaf.dtype, leaf.tobytes()) for leaf in jax.tree.leaves(tensors)]
    text = tokenizer.pieces, tokenizer.specials, tokenizer.stop_ids, tokenizer.chat_template
    return checkpoint.config, checkpoint.scheme, weights, text


def largest_file(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return max(files, key=lambda path: path.stat().st_size)


def flip(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def test_a_flipped_bit_is_refused_or_changes_nothing(stored):
    """Half of the flips fall evenly on files, and so mostly on metadata. Half fall on weights."""
    expected, rng, refused = contents(stored), np.random.default_rng(0), 0
    files = sorted(path for path in stored.rglob("*") if path.is_file() and path.stat().st_size)
    for trial in range(100):
        path = largest_file(stored) if trial % 2 else files[rng.integers(len(files))]
        bit = int(rng.integers(8 * path.stat().st_size))
        flip(path, bit)
        try:
            assert contents(stored) == expected, (path, bit)
        except ConfigError:
            refused += 1
        flip(path, bit)
    assert refused >= 50 and contents(stored) == expected


def test_every_digit_of_the_models_settings_is_guarded(stored):
    manifest = stored / "jetllama.json"
    text = manifest.read_bytes()
    for offset in range(text.index(b'"model"'), text.index(b'"converted_from"')):
        if text[offset : offset + 1].isdigit():
            flip(manifest, 8 * offset)
            with pytest.raises(ConfigError, match=r"jetllama\.json"):
                ModelLoader.open(ck.small_config(stored))
            flip(manifest, 8 * offset)


def test_zeros_in_one_chunk_name_their_tensor_and_spoil_no_other_read(stored):
    checkpoint = ModelLoader.open(ck.small_config(stored)).checkpoint
    rows, columns = checkpoint.whole("1.up")
    values = checkpoint.read("1.up", (rows, columns)).values
    corner = values[-1, -16:].tobytes()
    # Which file a chunk lands in depends on when the writer's threads reach it.
    (path,) = (path for path in stored.rglob("*") if path.is_file() and corner in path.read_bytes())
    data = path.read_bytes()
    assert data.count(corner) == 1
    path.write_bytes(data.replace(corner, bytes(16)))
    with pytest.raises(ConfigError, match=r"tensor 1\.up .* damaged \(its checksum differs\)"):
        ck.our_logits(stored, [1, 2, 3])
    np.testing.assert_array_equal(
        checkpoint.read("1.up", (slice(0, 8), columns)).values, values[:8]
    )


def test_any_rectangle_is_that_of_the_whole(stored):
    checkpoint, rng = ModelLoader.open(ck.small_config(stored)).checkpoint, np.random.default_rng(0)
    whole = checkpoint.read("head", checkpoint.whole("head")).values
    for _ in range(20):
        index = tuple(
            slice(*sorted(rng.choice(size + 1, 2, replace=False))) for size in whole.shape
        )
        np.testing.assert_array_equal(checkpoint.read("head", index).values, whole[index])
