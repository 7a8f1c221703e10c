"""What a check says about one part or exercise."""

import textwrap
from typing import NamedTuple


class Verdict(NamedTuple):
    status: str  # "passed", "failed", "not attempted", or "skipped" if it cannot run here
    hint: str = ""

    def describe(self, name: str) -> str:
        return f"{name}: {self.status}.\n{textwrap.indent(self.hint, '  ')}".strip()
