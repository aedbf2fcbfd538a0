"""Converts a list of `metrics` dicts to columns, and assigns a step to each record."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


class Log:
    """The logged metrics of a training run: one dict, called a record, per logging call.

    `log[key]` returns one metric of all records as an array. It is converted on demand,
    because few metrics are plotted. A value is missing if its key is absent, or if it is
    None (JSON's `null`) or a blank string (an empty CSV cell).

    Attributes:
        keys: The keys that have a value in at least one record.
        steps: The x coordinate of each record.
        unit: `"step"`, or `"record"` if `steps` holds only the indices of the records.
    """

    def __init__(self, records: Iterable[Mapping[str, Any]], steps: ArrayLike | None):
        self._records = list(records) if isinstance(records, Iterable) else []
        if not self._records or not all(isinstance(r, Mapping) for r in self._records):
            raise ValueError(
                "records must be a non-empty list of the dicts that metrics returns, got "
                f"{type(records).__name__} {records!r:.60}."
            )
        keys = set().union(*self._records)
        if invalid_keys := [key for key in keys if not isinstance(key, str)]:
            raise ValueError(
                f"The keys of records must be strings, got {invalid_keys[0]!r}. "
                "csv.DictReader uses None for a row with more cells than the header."
            )
        # A CSV header that is written as "a, b" has spaces around its keys.
        self._records = [{k.strip(): x for k, x in r.items()} for r in self._records]
        keys = {key.strip() for key in keys}
        self.keys = sorted(filter(self._has_any_value, keys), key=_get_natural_sort_key)
        if steps is None:
            self.steps, self.unit = self._infer_steps()
            return
        self.steps, self.unit = np.asarray(steps, float), "step"
        if self.steps.shape != (len(self._records),) or not _is_nondecreasing(self.steps):
            raise ValueError(
                f"steps must hold a number for each of the {len(self._records)} records, "
                f"in non-decreasing order, got {steps!r:.60}."
            )

    def __getitem__(self, key: str) -> np.ndarray:
        """Returns the value of `key` in each record, with NaN where it is missing."""
        column = np.full(len(self._records), np.nan)
        for index in np.flatnonzero(self.has_value(key)):
            value = self._records[index][key]
            try:
                column[index] = float(value)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"{key!r} must be a scalar number, got {value!r:.60} in "
                    f"records[{index}]."
                ) from error
        return column

    def has_key(self, key: str) -> np.ndarray:
        """Returns whether each record contains `key`, with or without a value."""
        return np.array([key in record for record in self._records])

    def has_value(self, key: str) -> np.ndarray:
        """Returns whether each record has a value for `key`."""
        return np.array([not _is_missing(record.get(key)) for record in self._records])

    def compute_increments(self, key: str) -> np.ndarray:
        """Returns how much the metric `key` changed at each record, as an array.

        Each value is compared with the previous logged value, and the first one with 0. The
        result is 0 for a record that has no value for `key`.
        """
        has_value, increments = self.has_value(key), np.zeros(len(self._records))
        increments[has_value] = np.diff(self[key][has_value], prepend=0)
        return increments

    def find_prefixes(self, field: str) -> list[str]:
        """Returns the prefix of each key of the form `prefix/field`."""
        return [k.removesuffix(f"/{field}") for k in self.keys if k.endswith(f"/{field}")]

    def _has_any_value(self, key: str) -> bool:
        return not all(_is_missing(record.get(key)) for record in self._records)

    def _infer_steps(self) -> tuple[np.ndarray, str]:
        """Returns the x coordinate of each record, and their unit, "step" or "record".

        The coordinates are the values of the first logged step counter that increases over
        the run. If there is no such counter, they are the indices of the records.
        """
        for counter in self._iterate_step_counters():
            is_known = ~np.isnan(counter)
            known = counter[is_known]
            if len(known) and _is_nondecreasing(known) and known[-1] > known[0]:
                # A record without the counter, such as an evaluation, gets the step of the
                # previous record. At the start of the log it gets the first known step.
                return known[np.maximum(np.cumsum(is_known) - 1, 0)], "step"
        return np.arange(len(self._records), dtype=float), "record"

    def _iterate_step_counters(self) -> Iterator[np.ndarray]:
        """Yields each logged counter of optimizer steps, with one value per record.

        The counters are yielded in order of preference.
        """
        for name in self.find_prefixes("step_count"):
            yield self[f"{name}/step_count"]
        for name in self.find_prefixes("skipped_steps"):
            yield self[f"{name}/total_steps"]
        for name in self.find_prefixes("clipped_steps"):
            yield self[f"{name}/total_steps"] + self[f"{name}/nonfinite_steps"]
        for name in self.find_prefixes("measured_at"):
            # `measured_at` is the step at which `collect_statistics` last measured. It can
            # lag behind the current step, so it is used only if it increases in every
            # record.
            counter = self[f"{name}/measured_at"] + 1
            if (np.diff(counter[~np.isnan(counter)]) > 0).all():
                yield counter


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _is_nondecreasing(steps: np.ndarray) -> bool:
    return bool(np.isfinite(steps).all() and (np.diff(steps) >= 0).all())


def _get_natural_sort_key(key: str) -> list[Any]:
    """Returns a sort key that orders `blocks/2` before `blocks/10`."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", key))]
