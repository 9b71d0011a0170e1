"""The list of all the kernel cases of `jetllama check`."""

from itertools import product

from jetllama.analysis.check.attention_cases import AttentionCase
from jetllama.analysis.check.matmul_cases import ExpertsCase, LoraCase, MatmulCase
from jetllama.analysis.check.sizes import Sizes
from jetllama.quantization.schemes import STORED_SCHEMES

_SOFTCAP = 2.0  # Scores are about 1 in size, so a cap of 50 would change too little to be seen.
KernelCase = MatmulCase | LoraCase | AttentionCase


def kernel_cases(sizes: Sizes) -> list[KernelCase]:
    both = (False, True)
    return [
        *(
            case(sizes, scheme, rows)
            for scheme in (None, *STORED_SCHEMES)
            for case, rows in ((MatmulCase, 8), (MatmulCase, 256), (ExpertsCase, 64))
        ),
        *(LoraCase(sizes, rows) for rows in (8, 256)),
        *(
            AttentionCase(sizes, head_dim, int8=int8, mixed=mixed)
            for head_dim, int8, mixed in product((64, 128, 256), both, both)
        ),
        AttentionCase(sizes, 128, int8=False, mixed=False, window=sizes.window),
        AttentionCase(sizes, 64, int8=True, mixed=True, window=sizes.window),
        AttentionCase(sizes, 128, int8=True, mixed=False, softcap=_SOFTCAP),
        AttentionCase(sizes, 256, int8=False, mixed=True, window=sizes.window, softcap=_SOFTCAP),
    ]
