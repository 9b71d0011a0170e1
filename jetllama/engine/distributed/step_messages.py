"""A step as it travels between hosts: one message, encrypted and authenticated."""

import safetensors.numpy
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from jetllama.engine.operations import PackedOperation
from jetllama.errors import StepError

KEY_BYTES = 32
_NONCE_BYTES = 12


def encode_step(operations: list[PackedOperation]) -> bytes:
    """Serializes a step. Each array's name identifies its operation, and names sort in order."""
    arrays = {
        f"{index:05} {packed.operation} {packed.size} {argument:05}": array
        for index, packed in enumerate(operations)
        for argument, array in enumerate(packed.arrays)
    }
    return safetensors.numpy.save(arrays)


def decode_step(message: bytes) -> list[PackedOperation]:
    operations: dict[str, PackedOperation] = {}
    for name, array in sorted(safetensors.numpy.load(message).items()):
        index, operation, size, _ = name.split()
        operations.setdefault(index, PackedOperation(operation, int(size), [])).arrays.append(array)
    return list(operations.values())


class StepCipher:
    """Encrypts the steps that travel between hosts.

    The key is new at each start and a step's number is its nonce, so no step can be replayed.
    """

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
