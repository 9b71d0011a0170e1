"""Reads `quantization_config`: which tool's layout the modules have, and with what settings."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jetllama.checkpoint_convert.readers.quantized import layouts
from jetllama.checkpoint_convert.readers.quantized.module import QuantizedModule
from jetllama.checkpoint_convert.readers.quantized.mxfp4 import Mxfp4Experts
from jetllama.checkpoint_convert.readers.tensor_files import FileTensor
from jetllama.errors import ConfigError
from jetllama.quantization.schemes import BLOCK, MXFP4, Scheme

# Activations and the KV cache are not quantized as the tool planned, so their scales are unused.
UNUSED_PARTS = (
    *(".input_scale", ".input_zero_point", ".input_scale_ub", ".output_scale", ".weight_shape"),
    ".activation_scale",
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".k_zero_point", ".v_zero_point"),
)


class QuantMethod(NamedTuple):
    scheme: Scheme
    marker_tensors: tuple[str, ...]  # A quantized module has a tensor whose label ends so.
    open: Callable[[str, tuple[int, int], dict[str, FileTensor]], QuantizedModule]


def _require(settings: dict[str, Any], key: str, *allowed: object) -> Any:
    """Reads a setting, which must be one of `allowed`. The first of those is its default."""
    value = settings.get(key)
    if value is None:
        return allowed[0]
    if isinstance(value, str):
        value = value.lower()
    if value not in allowed:
        raise ConfigError(
            f"`quantization_config` has {key}={value!s:.60}, which cannot be read; jetllama reads "
            f"{', '.join(map(str, allowed))}"
        )
    return value


def _check_group_size(size: object) -> int:
    """Checks that the columns which share a scale make whole blocks of BLOCK."""
    if type(size) is not int or size < 1 or size % BLOCK:
        raise ConfigError(
            f"`quantization_config` has group_size={size!s:.60}; it must be a multiple of {BLOCK}"
        )
    return size


def _tile(sizes: list[int] | None) -> layouts.Shape | None:
    """How many rows and columns share a scale, or None if each row has one scale."""
    if not sizes:
        return None
    rows, columns = sizes
    if type(rows) is not int or rows < 1:
        raise ValueError(f"its tiles have {rows!s:.60} rows")
    return rows, _check_group_size(columns)


def _packed_method(
    layout: Any, marker_tensors: tuple[str, ...], bits: int, size: int | None
) -> QuantMethod:
    size = None if size in (None, -1) else _check_group_size(size)  # With None, a row is one group.
    scheme = layouts.integer_scheme(bits, grouped=bool(size))
    return QuantMethod(scheme, marker_tensors, partial(layout, bits=bits, group_size=size))


def _scaled_method(is_integer: bool, tile: layouts.Shape | None) -> QuantMethod:
    scheme = layouts.byte_scheme(is_integer, grouped=bool(tile))
    return QuantMethod(
        scheme, (".weight_scale", ".weight_scale_inv"), partial(layouts.ScaledBytes, tile=tile)
    )


def _awq(settings: dict[str, Any]) -> QuantMethod:
    for key in ("version", "format"):
        _require(settings, key, "gemm")
    _require(settings, "zero_point", True)
    bits = _require(settings, "bits", 4)
    return _packed_method(layouts.Awq, (".qweight",), bits, settings.get("group_size", 128))


def _gptq(settings: dict[str, Any]) -> QuantMethod:
    _require(settings, "is_marlin_format", False)
    _require(settings, "pack_dtype", "int32")
    formats = {
        _require(settings, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")
    }
    layout = layouts.GptqV2 if "gptq_v2" in formats else layouts.Gptq
    bits = _require(settings, "bits", 4, 8)
    if bits == 8:
        _require(settings, "sym", True)
    return _packed_method(layout, (".qweight",), bits, settings.get("group_size", 128))


def _fp8(settings: dict[str, Any]) -> QuantMethod:
    _require(settings, "fmt", "e4m3")
    return _scaled_method(is_integer=False, tile=_tile(settings.get("weight_block_size")))


def _compressed_tensors(settings: dict[str, Any]) -> QuantMethod:
    unpacked = ("int-quantized", "float-quantized", "naive-quantized")
    layout = _require(settings, "format", "pack-quantized", *unpacked)
    _require(settings.get("sparsity_config") or {}, "format", "dense")
    if settings.get("transform_config"):
        raise ConfigError("`quantization_config` has a transform_config, which cannot be read")
    weights, *others = (group["weights"] for group in settings["config_groups"].values())
    if any(other != weights for other in others):
        raise ConfigError(
            "`quantization_config` has config_groups that differ, which cannot be read"
        )
    if layout == "pack-quantized":
        _require(weights, "type", "int")
        strategy = _require(weights, "strategy", "group", "channel")
        size = weights["group_size"] if strategy == "group" else None
        bits = _require(weights, "num_bits", 4, 8)
        if bits == 8:
            _require(weights, "symmetric", True)
        return _packed_method(layouts.PackQuantized, (".weight_packed",), bits, size)
    _require(weights, "num_bits", 8)
    _require(weights, "symmetric", True)
    strategy = _require(weights, "strategy", "tensor", "channel", "group", "block")
    tiles = {"group": [1, weights.get("group_size")], "block": weights.get("block_structure")}
    is_integer = _require(weights, "type", "int", "float") == "int"
    return _scaled_method(is_integer, _tile(tiles.get(strategy)))


def _mxfp4(_: dict[str, Any]) -> QuantMethod:
    return QuantMethod(MXFP4, ("_blocks",), Mxfp4Experts)


_METHODS = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    MXFP4.name: _mxfp4,
}


def parse_method(settings: dict[str, Any]) -> QuantMethod:
    named = {"quant_method": settings.get("quant_method") or "unnamed"}
    return _METHODS[_require(named, "quant_method", *_METHODS)](settings)
