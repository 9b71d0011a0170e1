import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.processes import ROOT, decode, serving

# Unpacked ahead of the checkout, and with nothing that only an extra would bring.
FROM_THE_WHEEL = """
import sys
sys.path.insert(0, sys.argv.pop(1))
sys.modules.update(dict.fromkeys(["tensorflow", "torch", "jetstream", "ray", "transformers", "matplotlib"]))
import jetllama.cli.main as cli
assert cli.__file__.startswith(sys.path[0])
cli.main(["serve", *sys.argv[1:]])
"""


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_serves_on_the_native_kernels(tiny, tmp_path):
    litter = shutil.ignore_patterns(".*", "*.so", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", ignore=litter)
    # Optimizing the kernels takes minutes, and every other test runs the optimized ones.
    flags = tmp_path / "source/jetllama/kernels/cpu/native/flags.json"
    flags.write_text(flags.read_text().replace("-O3", "-O0"))
    # Built against the jaxlib that is installed, so that nothing is downloaded.
    command = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"]
    command += ["--outdir", tmp_path, tmp_path / "source"]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout[-2000:] + built.stderr[-2000:]
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
        assert "jetllama/tokenization/templates/llama3.jinja" in wheel.namelist()
        assert "jetllama/server/http/playground/vendor/purify.min.js" in wheel.namelist()
    with serving(tiny, script=("-c", FROM_THE_WHEEL, tmp_path / "installed")) as server:
        assert len(decode(server.stub(), "Why?", 4)[0]) == 4
        assert "cpu kernels on" in server.log
