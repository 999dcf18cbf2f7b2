"""Cache groups: layers that keep the same part of a sequence, and so share one table of it.

`nbinfer_kernels.paging` describes raw blocks, quantized pages and sinks.
"""

from __future__ import annotations

from array import array
from collections import deque
from dataclasses import dataclass, field

from nbinfer.model.cache import longest_sequence, window_pages
from nbinfer_engine.scheduling.allocator import Allocator, Entry
from nbinfer_kernels.paging import PAGE, CacheLayout


@dataclass
class PageTable:
    pages: deque[Entry] = field(default_factory=deque)  # the last full pages; earlier ones have left the window
    history: array[int] = field(default_factory=lambda: array("i"))  # each full page's own block, or what it was
    raw: list[int] = field(default_factory=list)  # the raw blocks of page `raw_page` and after
    raw_page: int = 0
    sinks: int = 0

    def append(self, page: Entry) -> None:
        if not self.history:
            self.sinks = page.blocks[-1]
        self.pages.append(page)
        self.history.append(page.blocks[0])


class PageGroup:
    """The attention layers that have one window, or with 0, none."""

    def __init__(self, blocks: int, layout: CacheLayout, reusable: int, window: int) -> None:
        self.allocator, self._layout, self._window = Allocator(blocks, reusable), layout, window
        self.longest_sequence = longest_sequence(blocks, layout, window)
        self._kept = window_pages(window)

    def hits(self, keys: list[bytes]) -> set[int]:
        """The numbers of pages that a prompt could skip: those after which its whole window is cached."""
        found, streak = set(), 0
        for pages, key in enumerate(keys, 1):
            streak = streak + 1 if key in self.allocator else 0
            if streak >= min(pages, self._kept):
                found.add(pages)
        return found

    def open(self, keys: list[bytes]) -> PageTable:
        """A table that begins with the cached pages of `keys`."""
        skipped = max(0, len(keys) - self._kept)
        table = PageTable(history=array("i", [0] * skipped), raw_page=len(keys))
        for key in keys[skipped:]:
            table.append(page := self.allocator.acquire(key))
            page.popular = bool(self._window)  # a long prompt's other pages would flush it once it slides out
        return table

    def needed(self, table: PageTable, end: int) -> int:
        """The blocks that `grow` would take."""
        return self._raw_needed(table, end) + (end // PAGE - len(table.history) if self._layout.bits else 0)

    def needed_in_steps(self, tokens: int) -> int:
        """At most, for so many more tokens, if they may come a few at a time."""
        return min(-(-tokens // PAGE), self._kept + 1) + self._layout.open_page_blocks

    def holds_at_once(self, run: range) -> bool:
        """Whether a lone sequence has room to compute these positions in one step."""
        page = run.start // PAGE
        table = PageTable(history=array("i", [0] * page), raw_page=page)
        held = min(page, self._kept) + bool(self._layout.bits and 0 < page <= self._kept)
        return held + self.needed(table, run.stop) <= self.allocator.blocks

    def grow(self, table: PageTable, end: int) -> None:
        take = self.allocator.take
        table.raw += [take() for _ in range(self._raw_needed(table, end))]
        while len(table.history) < end // PAGE:
            if self._layout.bits:
                table.append(Entry((take(),) if table.history else (take(), table.raw[0])))
            else:
                table.append(Entry((table.raw[len(table.history) - table.raw_page],)))

    def publish(self, table: PageTable, page: int, key: bytes) -> None:
        if (back := len(table.history) - page) <= len(table.pages):
            self.allocator.publish(table.pages[-back], key)

    def keep_window(self, keys: list[bytes]) -> None:
        """Guard the pages that a hit on all of `keys` needs from the rest of a long prompt."""
        for key in keys[max(0, len(keys) - self._kept) :] if self._window else ():
            self.allocator.make_popular(key)

    def settle(self, table: PageTable, prompt_pages: int) -> None:
        """After a step, give up the raw blocks of the pages that it filled, and the pages that left the window."""
        if not (filled := (len(table.history) - table.raw_page) * (PAGE // self._layout.raw_tokens)):
            return
        if self._layout.bits:
            self.allocator.free(table.raw[0 if table.raw_page else 1 : filled])
        del table.raw[:filled]
        table.raw_page = len(table.history)
        while len(table.pages) > self._kept:
            is_reply = len(table.history) - len(table.pages) >= prompt_pages
            page = table.pages.popleft()
            # A next turn goes on from the end of the prompt or of the reply, and a long reply would flush the first.
            if is_reply and not page.popular:
                self.allocator.forget(page.key)
            self.allocator.release(page)

    def shorten(self, table: PageTable, end: int) -> None:
        self.allocator.free([table.raw.pop() for _ in range(-self._raw_needed(table, end))])

    def close(self, table: PageTable) -> None:
        self.allocator.free(table.raw)
        for page in reversed(table.pages):  # so that a prefix is evicted from its end
            self.allocator.release(page)

    def _raw_needed(self, table: PageTable, end: int) -> int:
        return -(-(end - table.raw_page * PAGE) // self._layout.raw_tokens) - len(table.raw)


@dataclass
class StateTable:
    source: Entry | None = None  # the state after the last step; None before the first token
    target: Entry | None = None  # where the scheduled step leaves it
    snapshot: bytes = b""  # the key under which others will find `target`


class StateGroup:
    """The recurrent layers. A block is a slot for all their states, which a step changes in place if it may."""

    def __init__(self, slots: int, snapshots: int) -> None:
        self.allocator = Allocator(slots, snapshots)

    def hits(self, keys: list[bytes]) -> set[int]:
        return {pages for pages, key in enumerate(keys, 1) if key in self.allocator}

    def open(self, keys: list[bytes]) -> StateTable:
        return StateTable(self.allocator.acquire(keys[-1]) if keys else None)

    def has_room(self, table: StateTable, draft: bool) -> bool:
        if draft:
            return table.target is not table.source or self.allocator.has_spare
        return self._may_overwrite(table.source) or self.allocator.available > 0

    def grow(self, table: StateTable, draft: bool) -> None:
        """A `draft` adds to a step that is scheduled already, and needs the old state in case it is rejected."""
        if not draft and table.source and self._may_overwrite(table.source):
            self.allocator.forget(table.source.key)
            table.target = table.source
        elif not draft or table.target is table.source:
            table.target = Entry((self.allocator.take(),))

    def settle(self, table: StateTable, keys: list[bytes]) -> None:
        source, target = table.source, table.target
        if target is None:
            return
        if source and source is not target:
            if source.key:  # a template must outlast the snapshots of the rows that follow it
                for key in reversed(keys):
                    self.allocator.refresh(key)
            self.allocator.release(source)
        if table.snapshot:
            self.allocator.publish(target, table.snapshot)
        table.source, table.target, table.snapshot = target, None, b""

    def undo(self, table: StateTable) -> None:
        """Drop the result of a step that had a draft."""
        assert table.target
        self.allocator.release(table.target)
        table.target = None

    def close(self, table: StateTable) -> None:
        if table.source:
            self.allocator.release(table.source)

    def _may_overwrite(self, state: Entry | None) -> bool:
        """A snapshot is given up only for want of room."""
        if state is None or state.users > 1:
            return False
        return not (state.key and (self.allocator.available if state.popular else self.allocator.has_spare))
