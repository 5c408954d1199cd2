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


def is_list(x: Tensor) -> bool:
    return x.dim() == 1 and x.dtype in (torch.int32, torch.int64)


class Rows:
    """Tokens may lie outside every row: in holes, which `lengths` leaves, or at either end.

    Whatever the host has to know of rows on a GPU, it takes from `on_host`, and so it waits once.
    """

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
        self.host_copy: Rows | None = None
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
            self.host_copy = None
            self.check(values, dim)
            self._start_over(None)

    def on_host(self) -> "Rows":
        if self.offsets.is_cpu:
            return self
        if self.host_copy is None:
            self.host_copy = self.fetched()
        return self.host_copy

    def fetched(self) -> "Rows":
        """A new copy on the host, for one wait. The offsets and lengths may be invalid."""
        offsets, lengths = self.offsets, self.lengths
        if lengths is None:
            return Rows(offsets.cpu(), None, {}, self.origin)
        if not (is_list(offsets) and is_list(lengths)) or offsets.device != lengths.device:
            return Rows(offsets.cpu(), lengths.cpu(), {}, self.origin)
        both = torch.cat([offsets, lengths]).cpu()
        return Rows(both[: offsets.size(0)], both[offsets.size(0) :], {}, self.origin)

    def uploaded(self, device: torch.device) -> "Rows":
        """Tight rows that the layer has made on the host, with no wait."""
        if self.offsets.device == device:
            return self
        rows = Rows(self.offsets.to(device, non_blocking=True), None, self.cache, self.origin, True)
        rows.host_copy = self
        return rows

    def check(self, values: Tensor, dim: int) -> None:
        host = self.on_host()
        ops._check_rows(values, dim, host.offsets, host.lengths)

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

    def end(self) -> int:
        return int(self.on_host().offsets[-1])

    def is_tight(self, tokens: int) -> bool:
        """Whether every token is in a row."""
        if self._tight is None:
            offsets = self.on_host().offsets
            self._tight = bool((offsets[0] == 0) & (offsets[-1] == tokens))
        return self._tight

    def owners(self, tokens: int) -> Tensor:
        """The row of each token. The rows must be tight."""
        if self._owners is None:
            self._owners = ops._token_rows(self.bounds(), tokens)
        return self._owners

    def positions(self, tokens: int) -> Tensor:
        """The position of each token in its row. The rows must be tight."""
        places = torch.arange(tokens, device=self.offsets.device)
        return places - self.starts().index_select(0, self.owners(tokens))

    def packed(self) -> tuple["Rows", Tensor]:
        """The same rows with nothing between them, and the place here of each token there."""
        if self._packed is None or self._places is None:
            self._packed = Rows.of_lengths(self.sizes(), self.origin)
            if not self.offsets.is_cpu:
                self._packed.host_copy = Rows.of_lengths(self.on_host().sizes(), self.origin)
            self._places = self._packed.places_from(self.starts())
        return self._packed, self._places

    def packs_to(self, other: "Rows") -> bool:
        return self._packed is other

    def places_from(self, starts: Tensor, step: int = 1) -> Tensor:
        """For each token of these tight rows, its row's start plus `step` times its position."""
        tokens = self.end()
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
        require(self.on_host().sizes() == other.on_host().sizes(), error)
