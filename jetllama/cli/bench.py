"""`jetllama bench`."""

import asyncio
import logging
import os
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

from jetllama.bench.config import BenchConfig
from jetllama.cli.flags import OutputFlags
from jetllama.errors import ConfigError
from jetllama.util.files import local_path

logger = logging.getLogger(__name__)
GROUPS = (BenchConfig, OutputFlags)


def _output_folder(config: BenchConfig) -> Path:
    """Creates and checks the folder before the run, so that no measurement is lost."""
    folder = local_path(config.output_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot create --output_dir={folder}: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise ConfigError(f"cannot write to --output_dir={folder}")
    return folder


def run(config: BenchConfig, output: OutputFlags) -> int:
    from jetllama.bench import report
    from jetllama.bench.load import run_benchmark
    from jetllama.tokenization.loading import load_tokenizer

    is_sweep = config.sweep is not None
    folder = _output_folder(config) if is_sweep or config.save_result else None
    reports = asyncio.run(run_benchmark(config, load_tokenizer(None, config.tokenizer)))
    data = report.as_json(reports, is_sweep)
    text = report.sweep_table(reports) if is_sweep else report.describe(reports[0])
    print(data if output.json else text)
    if folder:
        stem = folder / f"bench-{datetime.now():%Y%m%d-%H%M%S}"
        stem.with_suffix(".json").write_text(data + "\n")
        stem.with_suffix(".md").write_text(text + "\n")
        if is_sweep and find_spec("matplotlib"):
            report.plot(reports, stem.with_suffix(".png"))
        elif is_sweep:
            logger.warning("There is no plot without matplotlib: pip install 'jetllama[bench]'")
        logger.info("Wrote %s.*", stem)
    return 0 if all(each.successful_requests for each in reports) else 1
