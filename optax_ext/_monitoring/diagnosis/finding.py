"""The result type of `diagnose`."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Finding:
    """A likely problem in a training run. `str(finding)` is a readable description.

    Attributes:
        kind: The type of problem, as listed in `diagnose`. Code should test this field,
            because the wording of `problem` and `advice` may change.
        name: The name of the transformation whose state shows the problem.
        value: The measured number that caused the finding. The docstring of `diagnose`
            lists its meaning for each `kind`.
        problem: A description of the problem, with its measurements.
        advice: A suggestion for how to fix the problem.
        leaves: The paths of the affected parameters, in the form that the keys of `metrics`
            use. It is empty if they are unknown.

    Examples:
        >>> import optax_ext as ox
        >>> print(ox.Finding("frequent_skips", "skip", 0.5, "Half is skipped.", "Look."))
        [frequent_skips] skip: Half is skipped. Look.
    """

    kind: str
    name: str
    value: float
    problem: str
    advice: str
    leaves: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"[{self.kind}] {self.name}: {self.problem} {self.advice}"


def format_leaf_list(leaves: Sequence[str], max_count: int = 4) -> str:
    """Returns the first `max_count` of `leaves`, followed by "and N more" if needed."""
    suffix = f" and {len(leaves) - max_count} more" if len(leaves) > max_count else ""
    return ", ".join(leaves[:max_count]) + suffix
