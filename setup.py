"""Builds the native CPU kernels, once per instruction set. Metadata is in pyproject.toml."""

import copy
import json
import platform
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("jetllama/kernels/cpu/native")
FLAGS = json.loads((NATIVE / "flags.json").read_text())
MACHINE = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())


def library(name: str, source: str, flags: list[str]) -> Extension:
    """Optional: with no compiler the package still installs, and runs its portable backend."""
    xla_headers = Path(find_spec("jaxlib").origin).parent / "include"
    return Extension(
        f"jetllama.kernels.cpu._{name}",
        sources=[str(NATIVE / source)],
        depends=[str(header) for header in NATIVE.glob("*.h")],
        extra_compile_args=[*FLAGS["common"], *flags, "-g0", "-isystem", str(xla_headers)],
        extra_link_args=["-pthread"],
        language="c++",
        optional=True,
    )


class ParallelBuild(build_ext):
    """The instruction sets share a source file, so each needs its own folder for objects."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extension(self, extension: Extension) -> None:
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


kernels = [library(name, "ffi.cc", flags) for name, flags in FLAGS.get(MACHINE, {}).items()]
setup(
    ext_modules=[library("detect", "detect.cc", []), *kernels],
    cmdclass={"build_ext": ParallelBuild},
)
