"""Reads the YAML files that users write. They may hold API keys, so no message quotes them."""

from pathlib import Path
from typing import Any

import yaml

from jetllama.errors import ConfigError
from jetllama.util.files import read_text

_NULLS = ("", "~", "null", "Null", "NULL")


class _Loader(yaml.BaseLoader):
    """Keeps values as text, so that an API key of 0123 is not the number 83. Blank is None."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in _NULLS else node.value

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node.tag not in (
            self.DEFAULT_SCALAR_TAG,
            self.DEFAULT_SEQUENCE_TAG,
            self.DEFAULT_MAPPING_TAG,
        ):
            raise ConfigError(
                f"line {node.start_mark.line + 1} has a value that starts with `!`; put it in quotes"
            )
        return super().construct_object(node, deep)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        names = set()
        for name, _ in node.value:
            if name.value in names:
                raise ConfigError(
                    f"line {name.start_mark.line + 1} repeats a name; give it once, or with a list"
                )
            names.add(name.value)
        return mapping


def read_mapping(path: Path, example: str) -> dict[str, Any]:
    """Reads a mapping of text, None, lists and mappings. Errors show `example` as a valid line."""
    try:
        content = yaml.load(read_text(path), _Loader) or {}
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(
            f"it is not valid YAML{where}; use plain spaces, and put a value with punctuation in quotes"
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError("it is not valid YAML") from None
    if not isinstance(content, dict) or None in content:
        raise ConfigError(f"it must hold lines such as `{example}`")
    return content
