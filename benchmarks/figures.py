"""What a benchmark gives: figures against their targets, and the measurements behind them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Figure:
    """One measured number, and its target if it has one."""

    measure: str
    value: float
    # What the value is a number of: "x modelexpress", "%", "MiB".
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def target(self) -> str:
        if self.at_most is not None:
            return f"at most {self.at_most:g}"
        return "" if self.at_least is None else f"at least {self.at_least:g}"

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least


@dataclass(frozen=True)
class Findings:
    """What one row gives: its figures, and the measurements that they come from."""

    figures: list[Figure]
    measured: dict[str, Any] = field(default_factory=dict)
