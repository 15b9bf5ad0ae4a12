"""The cases that the user has accepted or excluded. The manifest keeps that for later runs."""

from collections.abc import Collection, Sequence

import msgspec

from prep.findings import UsageError, first_few
from prep.manifest import Manifest


class Review(msgspec.Struct, frozen=True):
    accepted: frozenset[str] = frozenset()
    excluded: frozenset[str] = frozenset()

    def after(self, last: Manifest | None) -> "Review":
        """With what the last conversion was told, unless this one says otherwise."""
        if last is None:
            return self
        return Review(
            self.accepted.union(last.accepted) - self.excluded,
            self.excluded.union(last.excluded) - self.accepted,
        )

    def require_among(self, ids: Collection[str]) -> None:
        if unknown := sorted((self.accepted | self.excluded).difference(ids)):
            raise UsageError(
                f"--accept or --exclude names {first_few(unknown)}, but the cases are "
                f"{first_few(ids, 3)}. Use the report's ids, and none that SOURCE no longer has."
            )


def review_of(accept: str | Sequence[str], exclude: str | Sequence[str]) -> Review:
    review = Review(
        *(frozenset([ids] if isinstance(ids, str) else ids) for ids in (accept, exclude))
    )
    if both := review.accepted & review.excluded:
        raise UsageError(f"{first_few(sorted(both))} cannot be both accepted and excluded.")
    return review
