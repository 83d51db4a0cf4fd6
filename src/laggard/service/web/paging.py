"""One page of a list that may be long."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from laggard.schema.queries import NotFoundError
from laggard.service.web.markup import link
from laggard.store.results import Page

ROWS = 100
Row = TypeVar("Row")


@dataclass
class PagedList(Generic[Row]):
    """`view` with `filters` is the address of the whole list."""

    IN_REPORT: ClassVar[int] = 10
    """How many pages of a list a report holds."""

    view: str
    filters: dict[str, object]
    total: int
    read: Callable[[Page], Sequence[Row]]
    page: int = 1
    size: int = ROWS

    def __post_init__(self) -> None:
        self.pages = max(1, -(-self.total // self.size))
        if not 1 <= self.page <= self.pages:
            raise NotFoundError(f"there is no page {self.page}; the last is {self.pages}")
        skipped = (self.page - 1) * self.size
        self.rows = self.read(Page(self.size, skipped)) if self.total else []
        self.first, self.last = skipped + 1, skipped + len(self.rows)

    @property
    def links(self) -> list[tuple[str, str]]:
        back = {"First": 1, "Previous": self.page - 1} if self.page > 1 else {}
        on = {"Next": self.page + 1, "Last": self.pages} if self.page < self.pages else {}
        return [
            (name, link(self.view, **self.filters, page=page if page > 1 else None))
            for name, page in (back | on).items()
            if self.pages > 2 or name in ("Previous", "Next")
        ]


def pages_of(rows: Sequence[Row]) -> Callable[[Page], Sequence[Row]]:
    return lambda page: rows[page.offset : page.offset + page.limit]
