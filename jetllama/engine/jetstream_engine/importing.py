"""Imports JetStream without its side effects. It is slow to import, and brings in TensorFlow."""

import logging
import os
from importlib import import_module
from typing import Any

import jax

from jetllama.engine.devices import quiet_absent_accelerators
from jetllama.errors import ConfigError


def import_jetstream(module: str) -> Any:
    quiet_absent_accelerators()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if "tree_map" not in vars(jax):  # JetStream 0.2.2 calls this removed alias at its first insert.
        vars(jax)["tree_map"] = jax.tree.map
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        return import_module(f"jetstream.{module}")
    except ImportError as error:
        raise ConfigError(
            f"JetStream is needed ({error}): pip install 'jetllama[jetstream]'"
        ) from error
    finally:
        root.setLevel(level)  # JetStream turns on debug logging, to stdout.
        root.handlers[:] = handlers
