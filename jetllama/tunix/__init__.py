"""jetllama as Tunix's rollout engine. It needs the `tunix` extra."""

from jetllama.tunix.rollout import JetllamaRollout

__all__ = ["JetllamaRollout"]
