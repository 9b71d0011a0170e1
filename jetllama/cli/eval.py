"""`jetllama eval`."""

from dataclasses import asdict, dataclass

from jetllama.api.config import EngineConfig
from jetllama.cli.flags import OutputFlags
from jetllama.errors import ConfigError
from jetllama.util.files import local_path, read_text
from jetllama.util.options import check_options, option


@dataclass(frozen=True)
class EvalFlags:
    text: str | None = option(None, "A text file to score.")
    max_eval_tokens: int = option(8192, "Score this many of its tokens, at most.", least=2)
    baseline_path: str | None = option(
        None, "Default: the checkpoint, or what it was converted from."
    )

    def __post_init__(self) -> None:
        check_options(self)


GROUPS = (EngineConfig, EvalFlags, OutputFlags)


def run(engine: EngineConfig, flags: EvalFlags, output: OutputFlags) -> None:
    if not flags.text:
        raise ConfigError("give --text, a file to score")
    if engine.lora_slots:
        raise ConfigError("to score an adapter, give its folder as --checkpoint_path")
    text = read_text(local_path(flags.text))
    from jetllama.analysis.evaluate import evaluate

    e = evaluate(engine, text, flags.max_eval_tokens, flags.baseline_path)
    rows = [
        ("", "Unquantized", "As configured"),
        (
            "perplexity",
            f"{e.baseline_perplexity:.3f}",
            f"{e.perplexity:.3f} ({e.perplexity / e.baseline_perplexity - 1:+.2%})",
        ),
        ("mean KL", "0", f"{e.mean_kl:.4f}"),
        ("top-1 agreement", "100%", f"{e.top1_agreement:.1%}"),
    ]
    output.show(asdict(e), f"{e.tokens} tokens, in windows of {e.window}.", rows)
    if not output.json:
        from rich.console import Console
        from rich.table import Table

        answers = Table("Prompt", *rows[0][1:], show_lines=True)
        for answer in e.answers:
            answers.add_row(answer["prompt"], answer["baseline"], answer["answer"])
        Console(markup=False, emoji=False).print("", answers)
