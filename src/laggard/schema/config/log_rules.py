"""`[[log_rules]]`: a site's own messages, and what they mean."""

import re
from typing import Literal

from pydantic import Field, field_validator

from laggard.schema.exit_reasons import Reason
from laggard.schema.settings import Settings


class LogRule(Settings):
    pattern: str = Field(max_length=1000)
    """A regular expression, searched in each line. The groups `rank` and `node` say whom it is about."""
    means: Literal[Reason, "ignore", "finished"]
    restart_helps: bool | None = None
    """Overrides the answer that the reason gives."""

    @property
    def reason(self) -> Reason | None:
        return None if self.means == "ignore" or self.means == "finished" else self.means

    @field_validator("pattern")
    @classmethod
    def _is_a_usable_pattern(cls, pattern: str) -> str:
        import polars as pl

        try:
            matches_nothing = re.search(pattern, "")
            # polars searches the whole log, and Python only the lines that polars found.
            pl.Series([""]).str.contains(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"not a regular expression: {error}") from None
        except pl.exceptions.PolarsError:
            raise ValueError(
                "look-around, back-references and very large repeats are not supported"
            ) from None
        if matches_nothing:
            raise ValueError("it matches every line")
        return pattern
