"""Quantizes a Hugging Face folder as other tools do.

Each writer takes a matrix and its module's name, and returns its tensors and their dequantization.
"""

import zlib

import torch
from safetensors.torch import load_file, save_file

from tests import checkpoints as ck


def _words(levels, bits, order=None):
    """Packs along the last axis."""
    per_word = 32 // bits
    runs = levels.long().reshape(*levels.shape[:-1], -1, per_word)
    return sum(
        runs[..., index] << bits * n for n, index in enumerate(order or range(per_word))
    ).int()


def _round(weight, bits, groups, symmetric=False):
    """Returns levels, scales [out, groups], zero points, and the dequantized weights."""
    top = 2**bits - 1
    peaks = torch.stack([weight[:, groups == n].abs().amax(1) for n in groups.unique()], 1)
    scales = (2 * peaks / top).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint(-1, 2, zeros.shape)
        zeros[0, 0] = 0
    levels = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return levels, scales, zeros, (levels - zeros[:, groups]) * scales[:, groups].float()


def awq(weight, _):
    levels, scales, zeros, dequantized = _round(weight, 4, torch.arange(weight.shape[1]) // 64)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    words = {"qweight": _words(levels.T, 4, order), "qzeros": _words(zeros.T, 4, order)}
    return words | {"scales": scales.T}, dequantized


def gptq(bits=4, size=64, shuffled=False, zero_point_offset=1):
    def write(weight, module):
        columns = weight.shape[1]
        groups = torch.arange(columns) // (size or columns)
        if shuffled:  # The query and key share an order, and the value has its own.
            seed = zlib.crc32(module.replace("k_proj", "q_proj").encode())
            groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(seed))]
        levels, scales, zeros, dequantized = _round(weight, bits, groups, symmetric=bits == 8)
        tensors = {
            "qweight": _words(levels, bits).T,
            "qzeros": _words(zeros.T - zero_point_offset, bits),
        }
        return tensors | {"scales": scales.T, "g_idx": groups.int()}, dequantized

    return write


def fp8(tile=None):
    def write(weight, _):
        rows, columns = tile or (1, weight.shape[1])
        tiles = weight.reshape(len(weight) // rows, rows, -1, columns)
        scales = tiles.abs().amax((1, 3), keepdim=True) / 448
        levels = (tiles / scales).to(torch.float8_e4m3fn)
        tensors = {"weight_scale_inv" if tile else "weight_scale": scales[:, 0, :, 0]}
        tensors["weight"] = levels.reshape(weight.shape)
        return tensors, (levels.float() * scales).reshape(weight.shape)

    return write


def write(base, folder, writer, settings):
    """Returns the quantized folder, and a reference folder of its dequantized weights."""
    torch.manual_seed(0)
    stored, dequantized = {}, {}
    for label, weight in load_file(base / "model.safetensors").items():
        module = label.removesuffix(".weight")
        if weight.ndim == 2 and ".layers." in label and not module.endswith(".gate"):
            tensors, dequantized[label] = writer(weight, module)
            stored |= {f"{module}.{part}": each.contiguous() for part, each in tensors.items()}
        else:
            stored[label] = dequantized[label] = weight
    quantized = ck.edited_copy(base, folder / "quantized", quantization_config=settings)
    reference = ck.edited_copy(base, folder / "same")
    save_file(stored, quantized / "model.safetensors")
    save_file(dequantized, reference / "model.safetensors")
    return quantized, reference


def compressed_tensors(layout, **arguments):
    """A writer that uses that package's own compressor, and the settings that go with it."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = BaseCompressor.get_value_from_registry(layout)

    def write(weight, _):
        rows, columns = {
            "tensor": weight.shape,
            "channel": (1, weight.shape[1]),
            "group": (1, weights.group_size),
            "block": weights.block_structure,
        }[weights.strategy]
        tiles = weight.reshape(len(weight) // rows, rows, -1, columns)
        scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), weights)
        if weights.strategy == "tensor":
            scale, zero = scale[0], zero[0]
        given = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        tensors = compressor.compress(given, scheme)
        return tensors | {"input_scale": torch.ones(1)}, compressor.decompress(tensors, scheme)[
            "weight"
        ]

    groups = {"group_0": scheme.model_dump(mode="json")}
    return write, {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
