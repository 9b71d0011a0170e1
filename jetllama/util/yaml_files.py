"""Reads the YAML files that users write. They may hold API keys, so no message quotes them."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from jetllama.errors import ConfigError
from jetllama.util.files import read_text

_NULLS = ("", "~", "null", "Null", "NULL")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # An escape such as "\0" can write these.
_TYPED_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("bool", "int", "float")}


class _Quoted(str):
    """A value that is text, whatever it looks like."""


class _Loader(yaml.BaseLoader):
    """Keeps values as text, so that an API key of 0123 is not the number 83. Blank is None."""

    def construct_scalar(self, node: Any) -> Any:
        if _NOT_TEXT.search(node.value):
            raise ConfigError(f"line {node.start_mark.line + 1} has an escape that is no character")
        if node.style:
            return _Quoted(node.value)
        return None if node.value in _NULLS else node.value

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
    except ConfigError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        raise ConfigError("it is not valid YAML") from None
    if not isinstance(content, dict) or None in content:
        raise ConfigError(f"it must hold lines such as `{example}`")
    return content


def with_types(value: Any) -> Any:
    """A value from `read_mapping`, with the numbers and booleans that YAML would find in it."""
    if isinstance(value, dict):
        return {key: with_types(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_types(each) for each in value]
    if value is None or isinstance(value, _Quoted):
        return value
    resolver: Any = yaml.resolver.Resolver()
    if resolver.resolve(yaml.ScalarNode, value, (True, False)) in _TYPED_TAGS:
        with suppress(ValueError):  # Such as 0x_, which has no digits.
            return yaml.safe_load(value)
    return value
