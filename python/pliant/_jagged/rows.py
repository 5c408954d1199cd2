"""Where the rows of a jagged batch lie among its tokens."""

import types
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from pliant import _C

NAMES = """
    _check_rows _token_rows _mute_holes
    _segment_cumsum _segment_matmul _segment_outer _segment_attention
"""
# Looked up now: torch does so lazily, which would cost the first capture its guards.
ops = types.SimpleNamespace(**{name: getattr(torch.ops.pliant, name) for name in NAMES.split()})


def require(holds: Tensor, error: Callable[[], Exception]) -> None:
    """A plan tests this with its other checks, and on a failure the call runs again to raise."""
    if torch.compiler.is_compiling():
        torch._assert_async(holds.all())
    elif not holds.all():
        raise error()


def along(line: Tensor, rank: int) -> Tensor:
    """One number for each token or row, shaped to broadcast against a tensor of this rank."""
    return line.view(line.size(0), *[1] * (rank - 1))


class Rows:
    """Tokens may lie outside every row: in holes, which `lengths` leaves, or at either end."""

    def __init__(
        self,
        offsets: Tensor,
        lengths: Tensor | None,
        cache: dict[str, Tensor],
        origin: str,
        tight: bool | None = None,
    ) -> None:
        self.offsets, self.lengths, self.origin = offsets, lengths, origin
        self.cache = cache  # torch's own, of the shortest and the longest length
        # The comparisons of the ragged size that got eager's answer, until it is used as a number.
        self.assumptions: list[tuple[str, int, bool]] | None = []
        self._start_over(tight)

    def _start_over(self, tight: bool | None) -> None:
        self._revision = self._revision_now()
        self._tight = False if self.lengths is not None else tight
        self._packed: Rows | None = None
        self._owners: Tensor | None = None
        self._places: Tensor | None = None

    def _revision_now(self) -> tuple[int, int]:
        return _C.revision(self.offsets), 0 if self.lengths is None else _C.revision(self.lengths)

    def follow_writes(self, values: Tensor, dim: int) -> None:
        """After a write to the offsets or the lengths, forgets what was derived from them."""
        if self._revision != self._revision_now():
            ops._check_rows(values, dim, self.offsets, self.lengths)
            self._start_over(None)

    @staticmethod
    def of_lengths(lengths: Tensor, origin: str) -> "Rows":
        return Rows(F.pad(lengths.cumsum(0), (1, 0)), None, {}, origin, tight=True)

    def count(self) -> int:
        return self.offsets.size(0) - 1

    def source(self) -> Tensor:
        """The tensor by which torch tells one ragged size from another."""
        return self.offsets if self.lengths is None else self.lengths

    def bounds(self) -> Tensor:
        return self.offsets.long()

    def starts(self) -> Tensor:
        return self.bounds()[:-1]

    def sizes(self) -> Tensor:
        return self.bounds()[1:] - self.starts() if self.lengths is None else self.lengths.long()

    def is_tight(self, tokens: int) -> bool:
        """Whether every token is in a row."""
        if self._tight is None:
            self._tight = bool((self.offsets[0] == 0) & (self.offsets[-1] == tokens))
        return self._tight

    def owners(self, tokens: int) -> Tensor:
        """The row of each token. The rows must be tight."""
        if self._owners is None:
            self._owners = ops._token_rows(self.bounds(), tokens)
        return self._owners

    def positions(self, tokens: int) -> Tensor:
        """The position of each token in its row. The rows must be tight."""
        return torch.arange(tokens) - self.starts().index_select(0, self.owners(tokens))

    def packed(self) -> tuple["Rows", Tensor]:
        """The same rows with nothing between them, and the place here of each token there."""
        if self._packed is None or self._places is None:
            self._packed = Rows.of_lengths(self.sizes(), self.origin)
            self._places = self._packed.places_from(self.starts())
        return self._packed, self._places

    def packs_to(self, other: "Rows") -> bool:
        return self._packed is other

    def places_from(self, starts: Tensor, step: int = 1) -> Tensor:
        """For each token of these tight rows, its row's start plus `step` times its position."""
        tokens = int(self.offsets[-1])
        return starts.index_select(0, self.owners(tokens)) + self.positions(tokens) * step

    def require_same(self, other: "Rows", op: str) -> None:
        def error() -> RuntimeError:
            ours, theirs = self.sizes().tolist(), other.sizes().tolist()
            if len(ours) != len(theirs):
                detail = f"one has {len(ours)} rows and the other {len(theirs)}"
            else:
                row = next(i for i in range(len(ours)) if ours[i] != theirs[i])
                detail = f"row {row} has length {ours[row]} in one and {theirs[row]} in the other"
            return RuntimeError(
                f"{op}: the ragged dimensions differ: {detail}.\n"
                f"  The first comes from {self.origin}, and the second from {other.origin}."
            )

        if self.count() != other.count():
            raise error()
        require(self.sizes() == other.sizes(), error)
