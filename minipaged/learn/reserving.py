"""The paper's baselines: one unbroken stretch for each request, from a buddy allocator."""

from collections.abc import Callable

from minipaged.memory.manager import BlockManager
from minipaged.memory.prefix_cache import CachedBlock
from minipaged.sequence import Sequence


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class BuddyAllocator:
    """Every piece is a power of two. It is split in halves to fit, and free halves are rejoined."""

    def __init__(self, slots: int) -> None:
        # (size, start), from the binary digits of `slots`, largest first
        sizes = [1 << bit for bit in reversed(range(slots.bit_length())) if slots >> bit & 1]
        self.free_pieces = {(size, sum(sizes[:index])) for index, size in enumerate(sizes)}

    def allocate(self, slots: int) -> tuple[int, int] | None:
        piece = min((piece for piece in self.free_pieces if piece[0] >= slots), default=None)
        if piece is None:
            return None
        self.free_pieces.remove(piece)
        size, start = piece
        while size >= 2 * slots:
            size //= 2
            self.free_pieces.add((size, start + size))
        return size, start

    def free(self, piece: tuple[int, int]) -> None:
        size, start = piece
        while (buddy := (size, start ^ size)) in self.free_pieces:
            self.free_pieces.remove(buddy)
            size, start = 2 * size, start & ~size
        self.free_pieces.add((size, start))


class ReservingManager(BlockManager):
    """Replaces the block manager, so that one scheduler serves every system."""

    def __init__(self, slots: int, reservation: Callable[[Sequence], int]) -> None:
        super().__init__(num_blocks=0, block_size=slots, enable_prefix_caching=False)
        self.allocator = BuddyAllocator(slots)
        self.reservation = reservation
        self.pieces: dict[Sequence, tuple[int, int]] = {}

    def admit(self, sequence: Sequence, hits: list[CachedBlock]) -> bool:
        if piece := self.allocator.allocate(self.reservation(sequence)):
            self.pieces[sequence] = piece
        return piece is not None

    def grow(self, sequence: Sequence) -> bool:
        return True  # it has all that it will ever need

    def free(self, sequence: Sequence) -> None:
        self.allocator.free(self.pieces.pop(sequence))
