"""The settings that Hugging Face keeps beside a tokenizer."""

from typing import Any, NamedTuple

from jetllama.util.files import Folder, read_text

_MAX_VOCABULARY = 1 << 20  # An added token's id sizes a table, so a larger id is ignored.
_LISTS_OF_SPECIALS = ("additional_special_tokens", "extra_special_tokens")


class AddedToken(NamedTuple):
    name: str
    token: int
    special: bool | None  # None if the settings do not say.


def _token_name(entry: Any) -> str | None:
    """A token's name, which settings give as a string or as an object's `content`."""
    name = entry.get("content") if isinstance(entry, dict) else entry
    return name if isinstance(name, str) else None


class TokenizerSettings:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.values = folder.json("tokenizer_config.json")

    def _entries(self) -> list[tuple[str, Any]]:
        """The settings, after special_tokens_map.json's, where older checkpoints name tokens."""
        return [*self._folder.json("special_tokens_map.json").items(), *self.values.items()]

    def named_tokens(self) -> dict[str, str]:
        """The tokens' names by their role, such as `eos_token`."""
        return {
            role: name
            for role, entry in self._entries()
            if role.endswith("_token") and (name := _token_name(entry))
        }

    def special_names(self) -> list[str]:
        """The tokens that have a role, and those that are listed as special without one."""
        lists = [entry for key, entry in self._entries() if key in _LISTS_OF_SPECIALS]
        listed = [_token_name(each) for entry in lists if isinstance(entry, list) for each in entry]
        return [*self.named_tokens().values(), *filter(None, listed)]

    def added_tokens(self) -> list[AddedToken]:
        listed = [
            (_token_name(entry), key, entry.get("special") if isinstance(entry, dict) else None)
            for key, entry in (self.values.get("added_tokens_decoder") or {}).items()
        ]
        older = [(name, key, None) for name, key in self._folder.json("added_tokens.json").items()]
        return [
            AddedToken(name, int(key), special)
            for name, key, special in listed or older
            if name and str(key).isdecimal() and int(key) < _MAX_VOCABULARY
        ]

    def chat_template(self, name: str = "default") -> str | None:
        """The named template, from its own file or the JSON settings. Most have only a default."""
        is_default = name == "default"
        file = "chat_template.jinja" if is_default else f"additional_chat_templates/{name}.jinja"
        if path := self._folder.find(file):
            return read_text(path)
        template = self.values.get("chat_template")
        template = template or self._folder.json("chat_template.json").get("chat_template")
        if isinstance(template, list):
            template = {each.get("name"): each.get("template") for each in template}.get(name)
        elif not is_default:
            return None
        return template if isinstance(template, str) else None
