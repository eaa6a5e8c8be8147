"""The answer of an analysis that cannot go on, which says where and why."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Refusal:
    # The name of the primitive.
    operation: str
    # Completes a sentence about that operation, such as "mixes rows with columns".
    reason: str

    def __str__(self) -> str:
        return f"{self.operation} {self.reason}"
