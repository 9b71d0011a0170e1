"""What to do about the tensors of a file that the model does not read."""

import logging
from collections.abc import Collection, Iterable

from jetllama.errors import ConfigError

logger = logging.getLogger(__name__)
ROPE_BUFFERS = ("inv_freq", "rope.freqs")  # RoPE's tables, which the config determines.
_MAX_NAMES_SHOWN = 3


def check_unread(stored: Iterable[str], read: Collection[str], layer_prefix: str) -> None:
    """Refuses an unread tensor inside a layer, since it would have changed the logits.

    One outside the layers, such as a value head, only gets a warning.
    """
    unread = sorted(
        label for label in stored if label not in read and not label.endswith(ROPE_BUFFERS)
    )
    for label in unread:
        if not label.startswith(layer_prefix):
            continue
        layer = layer_prefix + label.removeprefix(layer_prefix).partition(".")[0] + "."
        if not any(known.startswith(layer) for known in read):
            raise ConfigError(
                f"the checkpoint has {label}, but its config has too few layers for it"
            )
        raise ConfigError(
            f"the checkpoint has {label}, which the architecture in its config does not use; "
            "without it the answers would be wrong"
        )
    if unread:
        more = (
            f" and {len(unread) - _MAX_NAMES_SHOWN} more" if len(unread) > _MAX_NAMES_SHOWN else ""
        )
        logger.warning(
            "Ignoring %s%s, outside the layers", ", ".join(unread[:_MAX_NAMES_SHOWN]), more
        )
