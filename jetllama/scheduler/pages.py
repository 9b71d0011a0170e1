"""Gives sequences their pages in each cache group, and finds the prefixes that are already cached.

A page that the device evicts moves to the host's memory, if that has room, and can come back.
Steps run in order, so a page may be given away as soon as the last step that reads it is launched.

A group of recurrent states has no use for the pages that a span passes over. One state moves along
with the span, and is named by a run of the table's entries. The last of a run holds the state, and
is a snapshot if the span ended with that page.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from jetllama.cache_groups import CacheGroup, pages_held
from jetllama.scheduler.costs import Costs
from jetllama.scheduler.page_pool import PagePool
from jetllama.scheduler.sequence import TokenSequence
from jetllama.step import CopyPage, Preparation, RestorePage, SavePage
from jetllama.util.arrays import ceil_div

_NO_PAGE = -1
_END_THAT_MAY_DIFFER = 8  # A chat's next turn may differ in this many of a prompt's last tokens.


class PageAllocator:
    """A method that moves pages' contents adds those operations to the `moves` that it is given."""

    def __init__(self, groups: Sequence[CacheGroup], size: int, costs: Costs | None = None) -> None:
        self.groups = groups
        self.size = size  # Tokens in a page.
        self.costs = costs or Costs()
        self.counts: Counter[str] = Counter()
        self._is_recurrent = any(group.has_states for group in groups)
        self.forget()

    def forget(self) -> None:
        """Empties the prefix cache, since the pages' contents are gone. Nobody may hold a page."""
        self.pools = [PagePool(group.pages) for group in self.groups]
        self.host_pools = [PagePool(group.host_pages) for group in self.groups]

    @property
    def free(self) -> int:
        """The free pages of the group that has fewest."""
        return min([pool.free for pool in self.pools])

    @property
    def usage(self) -> float:
        """The share of the fullest group's pages that are held."""
        return max(1 - pool.free / pool.count for pool in self.pools)

    @property
    def host_usage(self) -> float:
        return max(len(pool.page_of) / max(pool.count, 1) for pool in self.host_pools)

    def share_needed(self, length: int) -> float:
        """The largest share of any group's pages that a sequence of that length holds."""
        return max(pages_held(each.spec, length, self.size) / each.pages for each in self.groups)

    def _first_needed(self, group: int, index: int) -> int:
        """The first page that the tokens of page `index` attend to."""
        return self.groups[group].spec.first_visible(index * self.size) // self.size

    def _cached_lengths(
        self, sequence: TokenSequence, group: int, most: int, has: Callable[[bytes], bool]
    ) -> set[int]:
        """The prefixes, by their length in pages, after which this group could go on."""
        lengths = {0}
        last_miss = -1
        for index in range(most):
            if not has(sequence.digest(index, self.size)):
                last_miss = index
                if last_miss >= self._first_needed(group, most):
                    break
            if last_miss < self._first_needed(group, index + 1):
                lengths.add(index + 1)
        return lengths

    def _longest_prefix(self, sequence: TokenSequence, most: int, on_host: bool) -> tuple[int, int]:
        """The longest prefix that every group has, and the longest that any has, in pages."""
        lengths = []
        for group, (pool, host) in enumerate(zip(self.pools, self.host_pools)):

            def has(digest: bytes, pool: PagePool = pool, host: PagePool = host) -> bool:
                return digest in pool.page_of or (on_host and digest in host.page_of)

            lengths.append(self._cached_lengths(sequence, group, most, has))
        return max(set.intersection(*lengths)), max(map(max, lengths))

    def _on_device(self, sequence: TokenSequence, group: int, hit: int) -> list[int]:
        """The pages that a group needs of a prefix, with `_NO_PAGE` for those that it lacks."""
        page_of = self.pools[group].page_of
        needed = sequence.digests[self._first_needed(group, hit) : hit]
        return [page_of.get(digest, _NO_PAGE) for digest in needed]

    def _best_prefix(self, sequence: TokenSequence, most: int) -> tuple[int, int]:
        """As `_longest_prefix`. The host's pages count if they cost less to fetch than to compute."""
        device_hit, in_any_group = self._longest_prefix(sequence, most, on_host=False)
        if not any(host.page_of for host in self.host_pools):
            return device_hit, in_any_group
        host_hit, in_any_group = self._longest_prefix(sequence, most, on_host=True)
        fetching = self.costs.restore * sum(
            len(each.layers) * self._on_device(sequence, group, host_hit).count(_NO_PAGE)
            for group, each in enumerate(self.groups)
        )
        computing = self.costs.of_tokens(device_hit * self.size, host_hit * self.size, self.groups)
        return host_hit if fetching < computing else device_hit, in_any_group

    def cached_pages(self, sequence: TokenSequence, reusable: int) -> int:
        """The length of the prefix that `admit` would find."""
        hit, _ = self._best_prefix(sequence, reusable // self.size)
        return hit

    def admit(self, sequence: TokenSequence, reusable: int, spare: int) -> bool:
        """Holds its cached pages, for up to `reusable` tokens, and sets pages aside for the rest.

        Does nothing, and returns false, unless every group would have `spare` pages left.
        """
        length = len(sequence.tokens)
        hit, in_any_group = self._best_prefix(sequence, reusable // self.size)
        dropped = [self._first_needed(group, hit) for group in range(len(self.groups))]
        found = [self._on_device(sequence, group, hit) for group in range(len(self.groups))]
        reserved = []
        for each, pool, first, pages in zip(self.groups, self.pools, dropped, found):
            held = min(
                pages_held(each.spec, length, self.size), ceil_div(length, self.size) - first
            )
            holders = [pool.holders[page] for page in pages if page != _NO_PAGE]
            reserved.append(held - len(holders))
            kept_back = 0 if each.has_states else spare  # A sequence's states do not grow.
            if reserved[-1] + holders.count(0) + kept_back > pool.free:
                return False
        sequence.tables = tuple(array("i", [0]) * first for first in dropped)
        sequence.dropped, sequence.reserved = dropped, reserved
        for group, pages in enumerate(found):
            self.pools[group].reserved += reserved[group]
            self._hold_prefix(sequence, group, pages)
        sequence.published = hit
        sequence.computed = hit * self.size
        sequence.branch_points = (hit, in_any_group, *self._prompt_ends(length))
        return True

    def _prompt_ends(self, length: int) -> tuple[int, ...]:
        """Where later prompts may part from this one near its end. A snapshot there costs a step."""
        if self._is_recurrent:
            return ((length - _END_THAT_MAY_DIFFER) // self.size,)
        return (length - 1) // self.size - 1, (length - 1) // self.size

    def _holds(self, sequence: TokenSequence, group: int, index: int) -> bool:
        """Whether this entry, which has not been dropped, is one by which it holds a page."""
        table = sequence.tables[group]
        if self.groups[group].has_states and (index + 1) * self.size < sequence.computed:
            return table[index] != table[index + 1]
        return True

    def _held(self, sequence: TokenSequence, group: int) -> list[int]:
        table, first = sequence.tables[group], sequence.dropped[group]
        if not self.groups[group].has_states:
            return table[first:].tolist()
        return list(dict.fromkeys(table[first:]))

    def _hold_prefix(self, sequence: TokenSequence, group: int, pages: list[int]) -> None:
        table, host = sequence.tables[group], self.host_pools[group]
        for page in pages:
            if page == _NO_PAGE:
                sequence.restores.append((group, len(table)))
                table.append(host.page_of[sequence.digests[len(table)]])
                host.hold(table[-1])
            else:
                table.append(page)
                self.pools[group].hold(page)

    def restore(self, sequence: TokenSequence, count: int, moves: list[Preparation]) -> None:
        """Brings back up to `count` of the sequence's pages from the host's memory."""
        for _ in range(min(count, len(sequence.restores))):
            group, index = sequence.restores.pop()
            table, pool = sequence.tables[group], self.pools[group]
            host_page, digest = table[index], sequence.digests[index]
            self._use_reservation(sequence, group)
            if digest in pool.page_of:  # Another sequence has brought it back meanwhile.
                table[index] = pool.page_of[digest]
                pool.hold(table[index])
            else:
                table[index] = self._take(group, moves)
                pool.name(table[index], digest)
                moves.append(RestorePage(group, host_page, table[index]))
                self.counts["pages_restored"] += 1
            self.host_pools[group].release(host_page)

    def _use_reservation(self, sequence: TokenSequence, group: int) -> None:
        if sequence.reserved[group]:
            sequence.reserved[group] -= 1
            self.pools[group].reserved -= 1

    def _take(self, group: int, moves: list[Preparation]) -> int:
        """A page to write. What it held goes to the host's memory first, unless it is there."""
        page, evicted = self.pools[group].take()
        host = self.host_pools[group]
        if evicted in host.page_of:
            host.hold(host.page_of[evicted])  # This counts as a use.
            host.release(host.page_of[evicted])
        elif evicted and host.free:
            host_page, _ = host.take()
            host.name(host_page, evicted)
            host.release(host_page)
            moves.append(SavePage(group, page, host_page))
            self.counts["pages_offloaded"] += 1
        return page

    def slide(self, sequence: TokenSequence) -> None:
        """Lets go of the pages that its next tokens will not see. Its last step must be launched."""
        if self._is_recurrent:
            self._name_full_pages(sequence)
        for group, table in enumerate(sequence.tables):
            first = self._first_needed(group, sequence.computed // self.size)
            if not self._holds(sequence, group, first):
                first += 1
            for index in range(sequence.dropped[group], first):
                sequence.dropped[group] = index + 1
                if not self._holds(sequence, group, index):
                    continue
                likely = any(
                    self._first_needed(group, point) <= index < point
                    for point in sequence.branch_points
                )
                self.pools[group].release(table[index], likely_reused=likely)

    def room(self, sequence: TokenSequence) -> int:
        """How many more tokens its next span may have: as many as every group has pages for.

        With recurrent layers it ends at the next branch point, so as to leave a snapshot there.
        """
        ends = []
        for each, table, reserved, pool in zip(
            self.groups, sequence.tables, sequence.reserved, self.pools
        ):
            end = len(table) + reserved + pool.free
            if not each.has_states or end * self.size == sequence.computed:
                ends.append(end)
            else:
                ends += [at for at in sequence.branch_points if at * self.size > sequence.computed]
        return min(ends) * self.size - sequence.computed

    def prepare(self, sequence: TokenSequence, length: int, moves: list[Preparation]) -> bool:
        """Makes the sequence sole holder of the pages that it will write, up to `length` tokens."""
        index = sequence.computed // self.size
        for group, table in enumerate(sequence.tables):
            pool = self.pools[group]
            if index < len(table) and pool.holders[table[index]] > 1:
                if not pool.free:
                    return False
                shared = table[index]
                table[index] = self._take(group, moves)
                pool.release(shared)
                moves.append(CopyPage(group, source=shared, target=table[index]))
            while len(table) * self.size < length:
                if self.groups[group].has_states and index < len(table):
                    table.append(table[-1])
                    continue
                self._use_reservation(sequence, group)
                if not pool.free:
                    return False
                table.append(self._take(group, moves))
        return True

    def publish(self, sequence: TokenSequence) -> None:
        """Offers the full pages. Steps run in order, so they are written by the time they are read.

        A state cannot be read in the step that writes it, so `slide` offers those a step later.
        """
        if not self._is_recurrent:
            self._name_full_pages(sequence)

    def _name_full_pages(self, sequence: TokenSequence) -> None:
        while (sequence.published + 1) * self.size <= min(sequence.computed, len(sequence.tokens)):
            index = sequence.published
            for group, table in enumerate(sequence.tables):
                if index >= sequence.dropped[group] and self._holds(sequence, group, index):
                    self.pools[group].name(table[index], sequence.digest(index, self.size))
            sequence.published += 1

    def fork(self, parent: TokenSequence) -> TokenSequence:
        """A copy that shares the parent's pages, until one of the two writes."""
        for group, pool in enumerate(self.pools):
            for page in self._held(parent, group):
                pool.hold(page)
        return replace(
            parent,
            tokens=list(parent.tokens),
            pending=0,
            digests=list(parent.digests),
            tables=tuple(table[:] for table in parent.tables),
            dropped=list(parent.dropped),
            reserved=[0] * len(self.pools),
            restores=[],
        )

    def release(self, sequence: TokenSequence) -> None:
        """Lets go of its pages. The last goes first, so that a prefix outlives what follows it."""
        if self._is_recurrent:
            self._name_full_pages(sequence)
        while sequence.restores:
            group, index = sequence.restores.pop()
            self.host_pools[group].release(sequence.tables[group][index])
            sequence.tables[group][index] = _NO_PAGE
        for group, pool in enumerate(self.pools[: len(sequence.tables)]):
            pool.reserved -= sequence.reserved[group]
            for page in reversed(self._held(sequence, group)):
                if page != _NO_PAGE:
                    pool.release(page)
        sequence.tables = ()
        sequence.computed = sequence.published = 0
