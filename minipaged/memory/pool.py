"""The physical blocks, and how many sequences hold each."""

from collections import OrderedDict


class BlockPool:
    """Every operation is O(1), whatever the size of the pool. A block is in one of four states:

    held       its reference count is above 0
    empty      released, with nothing worth keeping
    untouched  never handed out, so the operating system has not yet given it memory
    idle       released, but its K/V stays for the prefix cache until the space is needed
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.peak_used = 0
        self.enough_idle = num_blocks  # with so many idle, evict one rather than touch a new one
        self._references: dict[int, int] = {}
        self._empty: list[int] = []
        self.num_touched = 0
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    @property
    def num_used(self) -> int:
        return len(self._references)

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_used

    def reference_count(self, block: int) -> int:
        return self._references.get(block, 0)

    def allocate(self) -> int:
        """Prefer an empty block, then an untouched one, and only then evict an idle one."""
        if self._empty:
            block = self._empty.pop()
        elif self.num_touched < self.num_blocks and len(self._idle) < self.enough_idle:
            block = self.num_touched
            self.num_touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
        self._hold(block)
        return block

    def share(self, block: int) -> None:
        """Add a holder to a block that is held or idle."""
        if block not in self._references:
            del self._idle[block]
        self._hold(block)

    def release(self, block: int, keep_contents: bool) -> None:
        """Drop one holder. Releasing a block that nobody holds raises KeyError."""
        self._references[block] -= 1
        if self._references[block] == 0:
            del self._references[block]
            if keep_contents:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def empty_idle_blocks(self) -> None:
        self._empty.extend(self._idle)
        self._idle.clear()

    def _hold(self, block: int) -> None:
        self._references[block] = self.reference_count(block) + 1
        self.peak_used = max(self.peak_used, self.num_used)
