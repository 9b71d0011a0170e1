"""What the last release's manual showed keeps working."""

import json
from pathlib import Path

import pytest

from tests.processes import ROOT
from tests.released.surface import describe

RELEASES = sorted(Path(__file__).parent.glob("release_*.json"))


@pytest.fixture(scope="module")
def current():
    return json.loads(json.dumps(describe(ROOT)))


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def breaks_in_call(old, new):
    """What a caller that fits the `old` parameters would meet with the `new` ones."""

    def positional(parameters):
        return [each["name"] for each in parameters if each["kind"].startswith("positional")]

    breaks, by_name = [], {each["name"]: each for each in new}
    if positional(new)[: len(positional(old))] != positional(old):
        breaks.append("the order changed")
    for each in old:
        now = by_name.pop(each["name"], None)
        if now is None:
            breaks.append(f"{each['name']} is gone")
        elif "default" in each and now.get("default") != each["default"]:
            breaks.append(f"the default of {each['name']} changed")
    for name, each in by_name.items():
        if "default" not in each and not each["kind"].startswith("var"):
            breaks.append(f"{name} is new and required")
    return breaks


def test_calls_keep_their_order_names_and_defaults(released, current):
    for name, parameters in released["calls"].items():
        assert name in current["calls"]
        assert not breaks_in_call(parameters, current["calls"][name]), name


@pytest.mark.parametrize("section", ["attributes", "errors", "listed"])
def test_no_name_has_left(released, current, section):
    for group, names in released[section].items():
        assert set(names) <= set(current[section][group]), group


def test_flags_keep_their_names_and_defaults(released, current):
    for command, flags in released["flags"].items():
        for name, default in flags.items():
            assert current["flags"][command][name] == default


def test_each_kind_of_break_is_seen():
    first = {"name": "first", "kind": "positional_or_keyword"}
    second = {"name": "second", "kind": "positional_or_keyword", "default": "1"}
    extra = {"name": "extra", "kind": "keyword_only"}
    old = [first, second]
    assert breaks_in_call(old, [first, second, {**extra, "default": "0"}]) == []
    assert breaks_in_call(old, [second, first]) == ["the order changed"]
    assert breaks_in_call(old, [first]) == ["the order changed", "second is gone"]
    assert breaks_in_call(old, [first, second, extra]) == ["extra is new and required"]
    assert breaks_in_call(old, [first, {**second, "default": "2"}]) == [
        "the default of second changed"
    ]
