"""Random JSON schemas, each with an instance that is valid under it and has its keys in any order."""

from hypothesis import strategies as st

NAMES = st.sampled_from(["a", "ab", "end", "start", "größe", "x y", 'q"', "type", "n-1", "🦙"])
TEXTS = st.text(max_size=6) | st.sampled_from(["7", "true", "a\nb", "it's \\d", "}])", "</param"])
_FLOATS = st.floats(allow_nan=False, allow_infinity=False)
_SCALARS = st.none() | st.booleans() | st.integers(-999, 999) | TEXTS
_ANYTHING = st.recursive(
    _SCALARS | _FLOATS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=3,
)


def _fixed(schema, values):
    return values.map(lambda value: (schema, value))


@st.composite
def _bounded_numbers(draw):
    usual = st.floats(-1e6, 1e6) | st.sampled_from([0.0, 1e-6, -2.5e-7, 1e20])
    kind, values = draw(st.sampled_from([("integer", st.integers(-9999, 9999)), ("number", usual)]))
    value = draw(values)
    ends = st.sampled_from([-1000, -1, -3e-7, 0, 5e-7, 0.5, 1, 100])
    low, high = draw(ends), draw(ends)
    schema = {"type": kind}
    if low <= value:
        schema["minimum" if low == value or draw(st.booleans()) else "exclusiveMinimum"] = low
    if high >= value:
        schema["maximum" if high == value or draw(st.booleans()) else "exclusiveMaximum"] = high
    return schema, value


@st.composite
def _enums(draw):
    values = draw(st.lists(_SCALARS | st.just({"a": 1, "b": [2]}), min_size=1, max_size=3))
    value = draw(st.sampled_from(values))
    return {"enum": values}, {"b": [2], "a": 1} if isinstance(value, dict) else value


_LEAVES = st.one_of(
    _fixed({"type": "string"}, TEXTS),
    TEXTS.map(lambda text: ({"type": "string", "minLength": len(text), "maxLength": 12}, text)),
    _fixed({"type": "string", "pattern": "^[a-c]+-\\d"}, st.sampled_from(["a-1", "cab-22x"])),
    _fixed({"type": "string", "format": "date"}, st.dates().map(str)),
    _fixed({"type": "number"}, _FLOATS),
    _fixed({"type": ["boolean", "null"]}, st.none() | st.booleans()),
    _fixed({}, _ANYTHING),
    _bounded_numbers(),
    _enums(),
)


@st.composite
def objects(draw, members, names=NAMES):
    listed = draw(st.dictionaries(names, members, max_size=4))
    present = [name for name in listed if draw(st.integers(0, 3))]
    schema = {
        "type": "object",
        "properties": {name: own for name, (own, _) in listed.items()},
        "required": [name for name in present if draw(st.booleans())],
    }
    pairs = [(name, listed[name][1]) for name in present]
    extra, value = draw(members)
    match draw(st.sampled_from(["unsaid", "closed", "open", "patterned"])):
        case "closed":
            schema["additionalProperties"] = False
        case "open":
            schema["additionalProperties"] = extra
            pairs += [("other", value), ("abc", value)]
        case "patterned":
            schema |= {"patternProperties": {"^my_": extra}, "additionalProperties": False}
            pairs += [("my_own", value)]
    if not draw(st.integers(0, 3)):
        schema["minProperties"] = draw(st.integers(0, len(pairs)))
        schema["maxProperties"] = len(pairs) + draw(st.integers(0, 1))
    return schema, dict(draw(st.permutations(pairs)))


@st.composite
def _arrays(draw, members):
    prefix = draw(st.lists(members, max_size=2))
    item, value = draw(members)
    values = [each for _, each in prefix] + [value] * draw(st.integers(0, 3))
    schema = {"type": "array", "prefixItems": [each for each, _ in prefix], "items": item}
    if draw(st.booleans()):
        schema["minItems"] = draw(st.integers(0, len(values)))
        schema["maxItems"] = len(values) + draw(st.integers(0, 2))
    return schema, values


@st.composite
def _unions(draw, members):
    branches = draw(st.lists(members, min_size=2, max_size=3))
    return {"anyOf": [each for each, _ in branches]}, draw(st.sampled_from(branches))[1]


@st.composite
def _halves(draw, members):
    """An object whose properties are listed in two places."""
    (first, one), (second, other) = draw(members), draw(members)
    halves = [{"properties": {"one": first}}, {"properties": {"two": second}, "required": ["two"]}]
    pairs = draw(st.permutations([("one", one), ("two", other)]))
    return {"type": "object", "allOf": halves}, dict(pairs)


VALUES = st.recursive(
    _LEAVES,
    lambda inner: st.one_of(objects(inner), _arrays(inner), _unions(inner), _halves(inner)),
    max_leaves=8,
)
