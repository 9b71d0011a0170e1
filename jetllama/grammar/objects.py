"""The rule for an object whose members may come in any order.

A parametric rule carries 64 bits. Each listed member has one, which is set once it has been
written, so that it comes at most once and the object ends only when the required ones have come.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jetllama.grammar import lark
from jetllama.grammar.lark import Rules
from jetllama.grammar.syntax import JsonSyntax

_BITS = 64
_COUNTER_BITS = 16  # If the count is bounded, the top bits count the non-required members.
_MAX_COUNTED = (1 << _COUNTER_BITS) - 1


class Members(NamedTuple):
    """An object's members, each as the Lark for a key and its value."""

    required: Sequence[str]
    optional: Sequence[str]
    unlisted: Sequence[str]  # These stand for many keys, so they may repeat.


def _all(*conditions: str | None) -> str:
    first, *rest = [each for each in conditions if each] or ["true"]
    return f"and({first}, {_all(*rest)})" if rest else first


def object_rule(
    rules: Rules, syntax: JsonSyntax, members: Members, min_count: int, max_count: int | None
) -> str | None:
    """The rule for objects of `min_count` to `max_count` members, or None if there are none."""
    required, optional, unlisted = members
    # From here on, the bounds are on the members that are not required.
    min_count = max(min_count - len(required), 0)
    max_count = None if max_count is None else max_count - len(required)
    if (max_count is not None and max_count < min_count) or (
        min_count > len(optional) and not unlisted
    ):
        return None
    if max_count == 0:
        members = Members(required, (), ())
    if not any(members):
        inside = ""
    elif required or optional:
        inside = _in_any_order(rules, syntax.comma, members, min_count, max_count or None)
    else:
        one = rules.rule(" | ".join(unlisted))
        others = lark.repeats(max(min_count - 1, 0), max_count and max_count - 1)
        inside = one if max_count == 1 else f"{one} ({syntax.comma} {one}){others}"
    if inside and not (required or min_count):
        inside = f"{rules.rule(inside)}?"
    return rules.rule(f"{syntax.open_object} {inside} {syntax.close_object}")


def _in_any_order(
    rules: Rules, comma: str, members: Members, min_count: int, max_count: int | None
) -> str:
    """The Lark for one member or more, in any order.

    If there are more members than bits, the first required members keep their order, and the last
    optional ones may repeat.
    """
    counts = bool(min_count or max_count)
    bits = _BITS - _COUNTER_BITS * counts
    in_order, required = members.required[:-bits], members.required[-bits:]
    optional = members.optional[: bits - len(required)]
    repeatable = [*members.optional[len(optional) :], *members.unlisted]

    counter = f"[{bits}:{_BITS}]"
    has_required = f"is_ones([0:{len(required)}])" if required else None
    has_unused = None if repeatable else f"not(is_ones([0:{len(required) + len(optional)}]))"
    member = rules.new_name()

    def has_room(uncounted: int) -> str | None:
        return (
            f"lt({counter}, {max_count - uncounted})"
            if max_count and max_count < _MAX_COUNTED
            else None
        )

    def after_member(uncounted: int) -> str:
        """The rule after a member: the end, or a comma and another member.

        A rule can change the bits in only one way, so a member sets its own bit, and is counted
        here.
        """
        needed = min(min_count, _MAX_COUNTED) - uncounted
        may_end = _all(has_required, f"ge({counter}, {needed})" if needed > 0 else None)
        may_go_on = _all(has_unused, has_room(uncounted))
        if has_required:
            may_go_on = f"or(not({has_required}), {may_go_on})"
        state = f"incr({counter})" if uncounted else "_"
        name = rules.new_name()
        rules.define(f"{name}::_", f'"" %if {may_end} | {comma} {member}::{state} %if {may_go_on}')
        return name

    after_required = after_member(0)
    after_other = after_member(1) if counts else after_required
    choices = [
        f"{each} {after_required}::set_bit({bit}) %if bit_clear({bit})"
        for bit, each in enumerate(required)
    ]
    choices += [
        f"{each} {after_other}::set_bit({bit}) %if {_all(f'bit_clear({bit})', has_room(0))}"
        for bit, each in enumerate(optional, len(required))
    ]
    choices += [f"{each} {after_other}::_ %if {_all(has_room(0))}" for each in repeatable]
    rules.define(f"{member}::_", " | ".join(choices))
    return " ".join([*(f"{each} {comma}" for each in in_order), f"{member}::0x0"])
