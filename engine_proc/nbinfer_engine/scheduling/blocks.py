"""Which cache blocks hold which tokens. `nbinfer_kernels.paging` describes raw blocks, quantized pages and sinks."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from nbinfer_kernels.paging import PAGE, CacheLayout


@dataclass(eq=False)
class Page:
    """A full page, which sequences with the same prefix may share."""

    blocks: tuple[int, ...]  # its own; then, for a quantized first page, the sinks'
    key: bytes = b""  # a hash of all tokens up to its end, if it may be shared
    users: int = 1


@dataclass
class BlockTable:
    salt: bytes | None = b""  # all but the tokens that the cache depends on; with None, no page is shared
    length: int = 0  # tokens that are in the cache, or will be once the scheduled step has run
    pages: list[Page] = field(default_factory=list)
    history: array[int] = field(default_factory=lambda: array("i"))  # each page's own block
    raw: list[int] = field(default_factory=list)  # the raw blocks of page `raw_page` and after
    raw_page: int = 0
    keyed: int = 0  # so many of its pages have their key


class BlockPool:
    """Hands out used blocks before untouched ones, since on a CPU an untouched block takes no memory."""

    def __init__(self, blocks: int, layout: CacheLayout, reusable_blocks: int = 0) -> None:
        """Up to `reusable_blocks` keep pages that nobody uses, for later prompts; 0 turns prefix caching off."""
        self.blocks, self.open_page_blocks = blocks, layout.open_page_blocks
        self._layout = layout
        self._reusable_blocks = reusable_blocks
        self._free: list[int] = []
        self._touched = 0
        self._shared: dict[bytes, Page] = {}
        self._idle: OrderedDict[bytes, Page] = OrderedDict()  # least recently used first
        self._idle_blocks = 0

    @property
    def available(self) -> int:
        return len(self._free) + self.blocks - self._touched + self._idle_blocks

    @property
    def longest_sequence(self) -> int:
        return max(0, self.blocks - self.open_page_blocks) * PAGE

    def needed(self, table: BlockTable, tokens: int) -> int:
        """The blocks that `grow` would take."""
        end = table.length + tokens
        quantized = end // PAGE - len(table.pages) if self._layout.bits else 0
        return self._raw_needed(table, end) + quantized

    def reuse_prefix(self, table: BlockTable, tokens: list[int]) -> None:
        """Fill an empty table with cached pages, always leaving a token to compute."""
        while self._shares(table) and table.length + PAGE < len(tokens):
            page = self._shared.get(self._key(table, tokens))
            if page is None:
                break
            if not page.users:
                self._idle_blocks -= len(self._idle.pop(page.key).blocks)
            page.users += 1
            self._append(table, page)
            table.length += PAGE
            table.raw_page += 1
            table.keyed += 1

    def grow(self, table: BlockTable, tokens: list[int], count: int) -> None:
        """Make room for the next `count` of `tokens`.

        New pages can be shared at once: within a step, each layer writes all rows before any row attends.
        """
        table.length += count
        table.raw += [self._take() for _ in range(self._raw_needed(table, table.length))]
        while len(table.pages) < table.length // PAGE:
            if not self._layout.bits:
                blocks: tuple[int, ...] = (table.raw[len(table.pages) - table.raw_page],)
            else:
                blocks = (self._take(),) if table.pages else (self._take(), table.raw[0])
            self._append(table, Page(blocks))
        self.share(table, tokens)

    def share(self, table: BlockTable, tokens: list[int]) -> None:
        """Offer the full pages whose tokens are all known. A step that is scheduled ahead lacks the last."""
        while self._shares(table) and table.keyed < min(len(table.pages), len(tokens) // PAGE):
            page = table.pages[table.keyed]
            page.key = self._key(table, tokens)
            self._shared.setdefault(page.key, page)
            table.keyed += 1

    def settle(self, table: BlockTable) -> None:
        """After a step, give up the raw blocks of the pages that it filled."""
        filled = (len(table.pages) - table.raw_page) * (PAGE // self._layout.raw_tokens)
        if self._layout.bits:
            self._free += table.raw[0 if table.raw_page else 1 : filled]
        del table.raw[:filled]
        table.raw_page = len(table.pages)

    def shorten(self, table: BlockTable, length: int) -> None:
        """Forget the tokens after `length`, none of which filled a page."""
        table.length = length
        for _ in range(-self._raw_needed(table, length)):
            self._free.append(table.raw.pop())

    def release(self, table: BlockTable, keep: bool = True) -> None:
        """Empty a settled table. Unless `keep`, later prompts will not find its pages."""
        self._free += table.raw
        for page in reversed(table.pages):  # so that a prefix is evicted from its end
            page.users -= 1
            if not keep and self._shared.get(page.key) is page:
                del self._shared[page.key]
            if page.users:
                continue
            if self._shared.get(page.key) is page:
                self._idle[page.key] = page
                self._idle_blocks += len(page.blocks)
            else:
                self._free += page.blocks
        while self._idle_blocks > self._reusable_blocks:
            self._evict()
        vars(table).update(vars(BlockTable(table.salt)))

    def _shares(self, table: BlockTable) -> bool:
        return bool(self._reusable_blocks) and table.salt is not None

    def _raw_needed(self, table: BlockTable, end: int) -> int:
        return -(-(end - table.raw_page * PAGE) // self._layout.raw_tokens) - len(table.raw)

    def _take(self) -> int:
        if not self._free and self._touched < self.blocks:
            self._touched += 1
            return self._touched - 1
        if not self._free:
            self._evict()
        return self._free.pop()

    def _evict(self) -> None:
        key, page = self._idle.popitem(last=False)
        del self._shared[key]
        self._idle_blocks -= len(page.blocks)
        self._free += page.blocks

    @staticmethod
    def _append(table: BlockTable, page: Page) -> None:
        table.pages.append(page)
        table.history.append(page.blocks[0])

    @staticmethod
    def _key(table: BlockTable, tokens: list[int]) -> bytes:
        """The key of the table's first page that has none."""
        start = table.keyed * PAGE
        before = table.pages[table.keyed - 1].key if table.keyed else table.salt or b""
        return hashlib.blake2b(before + array("i", tokens[start : start + PAGE]).tobytes(), digest_size=16).digest()
