"""Presets at their real widths, cut to few enough layers to compile quickly."""

from dataclasses import replace

import jax

from jetllama.checkpoint_convert.checkpoint import RandomCheckpoint
from jetllama.engine.layout import Layout
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.models.families.gemma4 import Gemma4Settings
from jetllama.models.presets import find_preset


def one_period(model, size):
    """The preset's first layers, as far as the last new kind of layer."""
    preset = find_preset(model, size)
    if isinstance(preset.settings, Gemma4Settings):
        return _shortest_gemma_4(preset)
    kinds = [jax.tree.structure(layer) for layer in preset.skeleton.layers]
    layers = 1 + max(map(kinds.index, kinds))
    return replace(preset, layers=layers, windows=preset.windows[:layers])


def _shortest_gemma_4(preset):
    """A layer with a window and one without. Two more share their caches, if any layers do."""
    shares = preset.settings.first_sharing_layer < preset.layers
    windows = (preset.windows[0], None) * (2 if shares else 1)
    settings = preset.settings.model_copy(update={"first_sharing_layer": 2})
    return replace(preset, layers=len(windows), windows=windows, settings=settings)


def layout_as_published(config, model, devices) -> Layout:
    """The layout of `--random_weights`, which have the scheme that the model is published in."""
    return ModelLoader(config, RandomCheckpoint(model)).planner(devices)(config)
