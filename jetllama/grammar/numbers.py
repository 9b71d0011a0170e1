"""Numbers within bounds, as a terminal.

llguidance's own ranges have no exponents, so a model that means 1e-6 would be stopped after the 1.
"""

from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from jetllama.grammar import lark
from jetllama.grammar.schemas import Keywords

_EXPONENTS = range(-324, 309)  # The decimal exponents of a float64.
_FRACTION = r"(?:\.[0-9]+)?"
_UNSIGNED = f"(?:0|[1-9][0-9]*){_FRACTION}"


class _Bound(NamedTuple):
    """A lower bound, on a number or on its negation. Of two, the greater is the tighter."""

    value: Decimal
    exclusive: bool

    def scaled(self, exponent: int) -> "_Bound":
        return self._replace(value=self.value.scaleb(exponent))


def _tightest(clauses: Sequence[Keywords], name: str, sign: int) -> _Bound:
    given = [
        _Bound(sign * Decimal(repr(each[keyword])), exclusive)
        for each in clauses
        for keyword, exclusive in ((name.lower(), False), (f"exclusive{name}", True))
        if keyword in each
    ]
    return max(given, default=_Bound(Decimal("-inf"), False))


def _above(value: Decimal, *, or_equal: bool) -> str:
    """A regex for the unsigned decimals above `value`, which is not negative."""
    whole, _, fraction = f"{abs(value):f}".partition(".")
    fraction = fraction.rstrip("0")
    options = [f"[0-9]{{{len(whole) + 1},}}{_FRACTION}"]
    options += [
        f"{whole[:index]}[{int(digit) + 1}-9][0-9]{{{len(whole) - index - 1}}}{_FRACTION}"
        for index, digit in enumerate(whole)
        if digit != "9"
    ]
    options += [
        rf"{whole}\.{fraction[:index]}[{int(digit) + 1}-9][0-9]*"
        for index, digit in enumerate(fraction)
        if digit != "9"
    ]
    options.append(rf"{whole}\.{fraction}0*[1-9][0-9]*")
    if or_equal:
        options.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(?:\.0+)?")
    return lark.regex("|".join(options))


def _between(low: _Bound, negated_high: _Bound) -> str | None:
    """A terminal for the unsigned decimals within the bounds, or None. `low` is not negative."""
    high = -negated_high.value
    if low.value > high or (low.value == high and (low.exclusive or negated_high.exclusive)):
        return None
    parts = [lark.regex(_UNSIGNED), _above(low.value, or_equal=not low.exclusive)]
    if high.is_finite():
        parts.append(f"~{_above(high, or_equal=negated_high.exclusive)}")
    return f"({' & '.join(parts)})"


def _magnitudes(low: _Bound, negated_high: _Bound) -> list[str]:
    """Terminals for the magnitudes within the bounds, in plain and in scientific notation."""
    exponents = defaultdict(list)  # Grouped by the range of mantissas that each allows.
    for exponent in _EXPONENTS:
        first = max(low.scaled(-exponent), _Bound(Decimal(1), False))
        last = max(negated_high.scaled(-exponent), _Bound(Decimal(-10), True))
        if first.value <= -last.value:
            exponents[first, last].append(exponent)
    forms = [_between(low, negated_high)]
    for ends, fitting in exponents.items():
        spelt = "|".join(f"-0*{-each}" if each < 0 else rf"\+?0*{each}" for each in fitting)
        mantissas = _between(*ends)
        forms.append(mantissas and f"{mantissas} {lark.regex(f'[eE](?:{spelt})')}")
    return [each for each in forms if each]


def bounded_number(clauses: Sequence[Keywords]) -> str | None:
    """The terminal's body, or None if no number is within the bounds."""
    lower, negated_upper = _tightest(clauses, "Minimum", 1), _tightest(clauses, "Maximum", -1)
    positive = _magnitudes(max(lower, _Bound(Decimal(0), False)), negated_upper)
    negative = _magnitudes(max(negated_upper, _Bound(Decimal(0), False)), lower)
    return " | ".join([*positive, *(f'"-" {each}' for each in negative)]) or None
