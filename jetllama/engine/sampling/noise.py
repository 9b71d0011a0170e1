"""Gumbel noise that depends on a seed, a position and a token's id, and on nothing else.

It is what `jax.random.gumbel(fold_in(seed, position), [V])` gives. JAX cannot be asked for only one
device's part of that, and on CPU it stores the whole array after every few rounds of its hash.
"""

import jax
import jax.numpy as jnp
import numpy as np

Words = tuple[jax.Array, jax.Array]  # 64 bits as uint32, the high half first.

_FLOAT32 = np.finfo(np.float32)
_KEY_PARITY = np.uint32(0x1BD11BDA)
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def _threefry(key: Words, number: jax.Array) -> Words:
    """The hash Threefry-2x32-20 of a 32-bit number (Salmon et al., "Parallel random numbers")."""
    keys = *key, key[0] ^ key[1] ^ _KEY_PARITY
    high, low = keys[0], keys[1] + number
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            high = high + low
            low = high ^ (low << bits | low >> (32 - bits))
        high = high + keys[group % 3]
        low = low + (keys[(group + 1) % 3] + group)
    return high, low


def gumbel(
    seed_high: jax.Array, seed_low: jax.Array, positions: jax.Array, ids: jax.Array
) -> jax.Array:
    """One Gumbel sample per element. The arguments are 32-bit integers, broadcast together."""
    seed = seed_high.view(jnp.uint32), seed_low.view(jnp.uint32)
    high, low = _threefry(_threefry(seed, positions.view(jnp.uint32)), ids.view(jnp.uint32))
    mantissa = (high ^ low) >> (32 - _FLOAT32.nmant)
    uniform = (mantissa | np.float32(1).view(np.uint32)).view(jnp.float32) - 1
    return -jnp.log(-jnp.log(jnp.maximum(uniform, _FLOAT32.tiny)))
