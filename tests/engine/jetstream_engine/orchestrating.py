"""Calls to the JetStream Engine, as an orchestrator makes them."""

import numpy as np

from tests import checkpoints as ck


def create(folder, devices=None, sampling=(), **flags):
    from jetllama.engine.jetstream_engine import JetStreamEngine

    return JetStreamEngine.create(ck.small_config(folder, **flags), devices, **dict(sampling))


def prefill(engine, ids, **options):
    padded = np.pad(ids, (0, 1024 - len(ids)))
    return engine.prefill(
        params=engine.load_params(), padded_tokens=padded, true_length=len(ids), **options
    )


def generate(engine, state):
    """Each slot's (token, valid, length)."""
    state, result = engine.generate(engine.load_params(), state)
    result = result.convert_to_numpy()
    slots = map(result.get_result_at_slot, range(engine.max_concurrent_decodes))
    return [(slot.tokens.item(), slot.valid.item(), slot.lengths.item()) for slot in slots]


def answer(engine, ids, count):
    state = engine.insert(prefill(engine, ids), engine.init_decode_state(), 0)
    tokens, valid, _ = zip(*(generate(engine, state)[0] for _ in range(count)))
    assert all(valid)
    return list(tokens)
