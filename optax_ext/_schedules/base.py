"""The base classes of schedules, which provide operators, `repr` and a registry."""

import dataclasses
import functools
from typing import Any, ClassVar, dataclass_transform

import jax
import numpy as np

from optax_ext._schedules import counts
from optax_ext._utils import validation

# Maps the `kind` string that identifies a schedule in saved JSON to the schedule's class.
SCHEDULE_CLASSES: dict[str, type["Schedule"]] = {}


@dataclass_transform(frozen_default=True)
class Schedule:
    """An `optax.Schedule` that is immutable, hashable, and can be pickled or saved as JSON.

    To define a schedule, subclass this with annotated fields, a `kind` that identifies the
    class in a `ScheduleRecord`, and a `__call__` that accepts traced counts. The subclass
    becomes a frozen dataclass. Its fields may hold numbers, strings, booleans, None,
    schedules, and tuples of those.

    Examples:
        >>> import optax_ext as ox
        >>> class inverse_time(ox.Schedule, kind="inverse_time"):
        ...     half_life: float
        ...
        ...     def __call__(self, count):
        ...         return 1 / (1 + count / self.half_life)
        >>> schedule = 0.1 * inverse_time(100.0)
        >>> print(round(schedule(100), 3))
        0.05
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    # This makes NumPy defer to `__rmul__` in `np.float32(2) * schedule`.
    __array_ufunc__ = None

    def __init_subclass__(cls, kind: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        dataclasses.dataclass(
            cls, frozen=True, repr=False, init="__init__" not in vars(cls)
        )
        if "kind" in cls.__dataclass_fields__:
            raise ValueError(
                f"{cls.__name__} cannot have a field named kind, because ScheduleRecord "
                "uses that key for the class."
            )
        if kind is None:
            return
        registered = SCHEDULE_CLASSES.get(kind, cls)
        registered_name = f"{registered.__module__}.{registered.__qualname__}"
        # A class may be redefined under the same name, as when a notebook cell is rerun.
        if registered_name != f"{cls.__module__}.{cls.__qualname__}":
            raise ValueError(f"kind {kind!r} already names {registered_name}.")
        SCHEDULE_CLASSES[kind] = cls

    def __call__(self, count: Any) -> Any:
        """Returns the value at `count`, a scalar or an array. The first step is 0."""
        raise NotImplementedError(
            f"{type(self).__name__} must define __call__(self, count)."
        )

    def __repr__(self) -> str:
        arguments = ", ".join(
            f"{name}={value!r}" for name, value in get_fields(self).items()
        )
        return f"{type(self).__name__}({arguments})"

    def __mul__(self, other: Any) -> "Schedule":
        return _compose_pair("prod", self, other)

    def __rmul__(self, other: Any) -> "Schedule":
        return _compose_pair("prod", other, self)

    def __add__(self, other: Any) -> "Schedule":
        return _compose_pair("sum", self, other)

    def __radd__(self, other: Any) -> "Schedule":
        return _compose_pair("sum", other, self)

    def __neg__(self) -> "Schedule":
        return -1.0 * self


class BuiltinSchedule(Schedule):
    """A schedule that is evaluated with NumPy, or with JAX if the count is traced."""

    def __call__(self, count: Any) -> Any:
        """Returns a JAX array for a JAX `count`, and otherwise a float or NumPy array."""
        with jax.numpy_dtype_promotion("standard"), np.errstate(all="ignore"):
            normalized = counts.normalize_count(count)
            return counts.convert_result(self.compute_value(normalized), count, normalized)

    def compute_value(self, count: Any) -> Any:
        """Returns the schedule's value at step `count`. Subclasses must implement this.

        `__call__` has already converted `count` with `counts.normalize_count`.
        """
        raise NotImplementedError

    def normalize_fields(self, check: Any, *fields: str, **bounds: Any) -> None:
        """Replaces each of `fields` by the result of `check(name, value, **bounds)`.

        `check` validates the value and returns it in a canonical type, so that schedules
        with equal arguments compare equal.
        """
        for field in fields:
            object.__setattr__(self, field, check(field, getattr(self, field), **bounds))


check_static_integer = functools.partial(validation.check_integer, static=True)


def get_fields(schedule: Schedule) -> dict[str, Any]:
    """Returns the constructor arguments of `schedule` by name."""
    fields = dataclasses.fields(schedule)
    return {field.name: getattr(schedule, field.name) for field in fields if field.init}


def _compose_pair(reduction: str, left: Any, right: Any) -> Schedule:
    # `compose` is looked up in the registry because its module imports this one, so an
    # import would be circular.
    compose: Any = SCHEDULE_CLASSES["compose"]
    # `a + b + c` becomes one `compose`, so that long sums do not nest deeply.
    is_chained = isinstance(left, compose) and left.reduction == reduction
    return compose(*(left.schedules if is_chained else [left]), right, reduction=reduction)
