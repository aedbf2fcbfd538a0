"""Saves a schedule and its current step as JSON, and loads them with validation."""

import dataclasses
import difflib
import json
import math
import reprlib
import typing
from collections.abc import Collection
from typing import Any

import numpy as np

from optax_ext._schedules.base import (
    SCHEDULE_CLASSES,
    Schedule,
    check_static_integer,
    get_fields,
)
from optax_ext._schedules.combinators import Child, compose, convert_child, convert_children
from optax_ext._utils import validation

VERSION = 2
MAX_DEPTH = 100
MAX_LENGTH = 10_000_000

_DEPTH_ERROR = f"The record nests deeper than the limit of {MAX_DEPTH} schedules."


@dataclasses.dataclass(frozen=True)
class ScheduleRecord:
    """A schedule and its current count, which can be saved next to a checkpoint.

    Attributes:
        schedule: The schedule, including all of its children.
        step: The number of completed steps, which is the count that the next step uses.

    Examples:
        >>> import optax_ext as ox
        >>> record = ox.ScheduleRecord(0.5 * ox.cosine(1.0, 0.0, 1000), step=250)
        >>> ox.ScheduleRecord.from_json(record.to_json()) == record
        True
    """

    schedule: Child
    step: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "schedule", convert_child("schedule", self.schedule))
        object.__setattr__(
            self, "step", check_static_integer("step", self.step, at_least=0)
        )

    def to_json(self) -> str:
        """Returns the record as indented JSON that preserves every number exactly.

        Raises:
            ValueError: The schedule contains a plain function, the record exceeds
                `MAX_DEPTH` or `MAX_LENGTH`, or `from_json` would not restore an equal
                record.
        """
        schedule = _encode_value(self.schedule, "schedule", depth=0)
        record = {"version": VERSION, "step": self.step, "schedule": schedule}
        text = json.dumps(record, indent=2) + "\n"
        # A user-defined schedule may differ after it is saved and loaded. Loading `text`
        # now reports that at save time, instead of when training resumes.
        if (loaded := self.from_json(text)) != self:
            raise ValueError(
                f"{self.schedule} would load as {loaded.schedule}. Its fields must hold "
                "what they are annotated with, and tuples rather than lists."
            )
        return text

    @classmethod
    def from_json(cls, text: str | bytes) -> "ScheduleRecord":
        """Returns the record that `to_json` saved as `text`.

        No modules are imported, so import any user-defined schedule classes first.

        Raises:
            ValueError: The text is not a valid record. The message gives the path of the
                invalid field, such as `schedule.schedules[1].steps`.
        """
        if not isinstance(text, str | bytes | bytearray):
            raise ValueError(
                f"text must be the record's JSON as str or bytes, got {reprlib.repr(text)}."
            )
        if len(text) > MAX_LENGTH:
            raise ValueError(
                f"The record has length {len(text):,}, which exceeds the limit of "
                f"{MAX_LENGTH:,}."
            )
        try:
            return cls._parse_json(text)
        except ValueError as error:
            # The message may quote a huge string from the file. `from None` keeps the
            # traceback from printing the untruncated message.
            raise ValueError(_truncate_message(str(error))) from None

    @classmethod
    def _parse_json(cls, text: str | bytes | bytearray) -> "ScheduleRecord":
        try:
            # Given bytes, `json` reads UTF-8 and UTF-16 and skips a byte order mark.
            data = text.encode() if isinstance(text, str) else text
            record = json.loads(data, object_pairs_hook=_JsonObject)
        except RecursionError:
            raise ValueError(_DEPTH_ERROR) from None
        except ValueError as error:
            raise ValueError(f"The record is not valid JSON: {error}") from error
        if not isinstance(record, _JsonObject):
            raise ValueError(f"A record must be a JSON object, got {reprlib.repr(record)}.")
        # `version` is checked before the field names, so that a record in a newer format is
        # reported as too new, and not as having unknown fields.
        version = check_static_integer(
            "version", record.get("version", VERSION), at_least=1
        )
        if version > VERSION:
            raise ValueError(
                f"version is {record['version']}, but this release of optax_ext reads "
                f"records up to version {VERSION}. Upgrade optax_ext."
            )
        names = ("version", "step", "schedule")
        _check_fields(record, "", names)
        return cls(
            _decode_value(record["schedule"], "schedule", version, depth=0), record["step"]
        )


class _JsonObject(dict):
    """A JSON object that records a duplicate key, which `json` accepts silently."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__()
        self.duplicate_key = None
        for key, value in pairs:
            self.duplicate_key = key if key in self else self.duplicate_key
            self[key] = value


def _encode_value(value: Any, path: str, depth: int) -> Any:
    if isinstance(value, tuple | list):
        return [
            _encode_value(x, f"{path}[{i}]", _get_item_depth(x, depth))
            for i, x in enumerate(value)
        ]
    if isinstance(value, Schedule):
        kind = next(
            (kind for kind, cls in SCHEDULE_CLASSES.items() if cls is type(value)), None
        )
        if kind is None:
            raise ValueError(
                f"{path} cannot be recorded: {type(value).__name__} has no kind. Define it "
                f'as class {type(value).__name__}(ox.Schedule, kind="...").'
            )
        depth = _increment_depth(depth)
        fields = get_fields(value).items()
        return {
            "kind": kind,
            **{k: _encode_value(x, f"{path}.{k}", depth) for k, x in fields},
        }
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{path} cannot be recorded: JSON has no {value}.")
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(
        f"{path} cannot be recorded: it is {value!r}. Use a schedule of optax_ext "
        "there, or subclass ox.Schedule."
    )


def _decode_value(value: Any, path: str, version: int, depth: int) -> Any:
    if isinstance(value, list):
        return tuple(
            [
                _decode_value(x, f"{path}[{i}]", version, _get_item_depth(x, depth))
                for i, x in enumerate(value)
            ]
        )
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{path} must be a finite number, got {value}.")
    if not isinstance(value, _JsonObject):
        return value
    depth = _increment_depth(depth)
    if "kind" not in value:
        raise ValueError(f"{path}.kind is missing: an object there must be a schedule.")
    kind = value["kind"]
    if not isinstance(kind, str) or kind not in SCHEDULE_CLASSES:
        raise ValueError(
            f"{path}.kind is {reprlib.repr(kind)}, which is unknown. "
            f"{_format_suggestion(kind, SCHEDULE_CLASSES)} "
            "A user-defined kind must be imported before loading."
        )
    cls = SCHEDULE_CLASSES[kind]
    fields = {
        field.name: field
        for field in dataclasses.fields(cls)
        if field.init and field.metadata.get("since_version", 1) <= version
    }
    # Even fields that have a default must be present in the JSON. Otherwise a field that
    # was deleted by accident would silently change the schedule.
    _check_fields(value, f"{path}.", ["kind", *fields])
    arguments = {
        name: _decode_value(value[name], f"{path}.{name}", version, depth)
        for name in fields
    }
    try:
        # The constructors of built-in schedules validate their arguments themselves.
        if not cls.__module__.startswith(__package__):
            arguments = {
                k: _check_annotated_field(k, x, fields[k].type)
                for k, x in arguments.items()
            }
        if cls is compose:
            return compose(
                *convert_children("schedules", arguments.pop("schedules")), **arguments
            )
        return cls(**arguments)
    except (TypeError, ValueError) as error:
        starts_with_field = str(error).startswith(tuple(fields))
        raise ValueError(f"{path}{'.' if starts_with_field else ': '}{error}") from error


def _check_annotated_field(name: str, value: Any, annotation: Any) -> Any:
    """Validates a field of a user-defined schedule, if its annotation is a simple type."""
    match getattr(annotation, "__name__", annotation):
        case "int":
            return check_static_integer(name, value)
        case "float":
            validation.check_number(name, value)
        case "bool":
            validation.check_bool(name, value)
        case "str" if not isinstance(value, str):
            raise ValueError(f"{name} must be a string, got {value!r}.")
        case "Schedule" | "Callable":
            return convert_child(name, value)
        case "tuple" if not isinstance(value, tuple):
            raise ValueError(f"{name} must be a list, got {value!r}.")
        case "tuple" if typing.get_args(annotation)[1:] == (...,):
            item = typing.get_args(annotation)[0]
            return tuple(
                _check_annotated_field(f"{name}[{i}]", x, item) for i, x in enumerate(value)
            )
    return value


def _check_fields(node: _JsonObject, prefix: str, names: Collection[str]) -> None:
    if node.duplicate_key is not None:
        raise ValueError(f"{prefix}{node.duplicate_key} is given twice.")
    for name in node:
        if name not in names:
            raise ValueError(
                f"{prefix}{name} is not a field. {_format_suggestion(name, names)}"
            )
    for name in names:
        if name not in node:
            raise ValueError(f"{prefix}{name} is missing.")


def _truncate_message(message: str, max_length: int = 800) -> str:
    if len(message) <= max_length:
        return message
    return f"{message[: max_length // 2]}...{message[-max_length // 2 :]}"


def _format_suggestion(name: object, choices: Collection[str]) -> str:
    matches = difflib.get_close_matches(str(name)[:100].lower(), choices, n=1)
    return (
        f"Did you mean {matches[0]!r}?"
        if matches
        else f"The choices are {sorted(choices)}."
    )


def _get_item_depth(item: Any, depth: int) -> int:
    """Returns the nesting depth of `item`, an element of a list at `depth`.

    The result is `depth + 1` if `item` is itself a list or tuple, and `depth` otherwise. If
    `item` is a schedule, `_encode_value` or `_decode_value` increments the depth.
    """
    return _increment_depth(depth) if isinstance(item, tuple | list) else depth


def _increment_depth(depth: int) -> int:
    if depth >= MAX_DEPTH:
        raise ValueError(_DEPTH_ERROR)
    return depth + 1
