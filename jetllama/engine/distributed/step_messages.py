"""A step as it travels between hosts: one message, encrypted and authenticated."""

import safetensors.numpy
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from jetllama.engine.operations import PackedOperation
from jetllama.errors import StepError

KEY_BYTES = 32
_NONCE_BYTES = 12


def encode_step(calls: list[PackedOperation]) -> bytes:
    """Each array's name says which call it is for, and sorts in order."""
    arrays = {
        f"{place:05} {call.operation} {call.size} {argument:05}": array
        for place, call in enumerate(calls)
        for argument, array in enumerate(call.arrays)
    }
    return safetensors.numpy.save(arrays)


def decode_step(message: bytes) -> list[PackedOperation]:
    calls: dict[str, PackedOperation] = {}
    for name, array in sorted(safetensors.numpy.load(message).items()):
        place, operation, size, _ = name.split()
        calls.setdefault(place, PackedOperation(operation, int(size), [])).arrays.append(array)
    return list(calls.values())


class StepCipher:
    """The key is new at each start, and a step's number is its nonce, so no step can be replayed."""

    def __init__(self, key: bytes) -> None:
        self._aead = ChaCha20Poly1305(key)

    def encrypt(self, number: int, message: bytes) -> bytes:
        return self._aead.encrypt(number.to_bytes(_NONCE_BYTES), message, None)

    def decrypt(self, number: int, message: bytes) -> bytes:
        try:
            return self._aead.decrypt(number.to_bytes(_NONCE_BYTES), message, None)
        except InvalidTag:
            raise StepError(
                f"step {number} did not come from process 0, and was refused; someone else can "
                "reach --coordinator_address"
            ) from None
