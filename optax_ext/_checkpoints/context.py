"""Defines `Migration`, which holds the inputs and the messages of `migrate_state`."""

import dataclasses
import warnings
from collections.abc import Collection, Iterable, Mapping

from optax_ext._checkpoints.indexing import StateIndex, normalize_parameter_path


@dataclasses.dataclass
class Migration:
    """The context that is passed to every step of one `migrate_state` call.

    Attributes:
        saved: The arrays of the state from the checkpoint, as organized by `index_state`.
        initial: The arrays of the new state, which the current optimizer's `init` returned.
        renamed: Maps old paths of parameters or layers to new paths, or to None to drop
            them.
        discard: The names of the saved fields and transformations that the user asked to
            ignore.
        not_carried: Descriptions of the state that was reinitialized or dropped.
            `report_differences` lists them in a warning.
        changes: Further sentences for that warning, such as that the optimizer's class has
            changed.
        unmatched_parameters: Descriptions of saved arrays whose parameter is missing or has
            another shape. `report_differences` lists them in a ValueError.
        unmatched_fields: Saved data that has no destination in the current optimizer, such
            as a moment or a partly accumulated gradient. Each key is the name that the user
            can pass in `discard`, and each value is a description for the error message.
    """

    saved: StateIndex
    initial: StateIndex
    renamed: Mapping[str, str | None]
    discard: Collection[str]
    not_carried: list[str] = dataclasses.field(default_factory=list)
    changes: list[str] = dataclasses.field(default_factory=list)
    unmatched_parameters: list[str] = dataclasses.field(default_factory=list)
    unmatched_fields: dict[str, str] = dataclasses.field(default_factory=dict)

    def rename_parameter(self, path: str) -> str | None:
        """Returns the new path of the parameter saved at `path`, or None to drop it.

        The longest key of `self.renamed` that is a prefix of `path` is replaced by its
        value.
        """
        path = normalize_parameter_path(path)
        # `normalize_parameter_path` removed any trailing "/value", which Flax adds to the
        # paths of boxed parameters. But "value" can also be a parameter's real name.
        # `full_path` restores the suffix, so that a key of `self.renamed` that ends in
        # "/value" can match.
        full_path = f"{path}/value" if path else ""
        for old_path in sorted(self.renamed, key=len, reverse=True):
            if f"{full_path}/".startswith(f"{old_path}/"):
                if (new_path := self.renamed[old_path]) is None:
                    return None
                return normalize_parameter_path(new_path + full_path[len(old_path) :])
        return path

    def match_rows(
        self, description: str, saved_paths: list[str], initial_paths: list[str]
    ) -> list[int | None]:
        """Returns the index in `saved_paths` of each of `initial_paths`, or None if absent.

        Both lists hold parameter paths. `saved_paths` are renamed according to
        `self.renamed` before they are compared. For each path that is absent, a message
        that starts with `description` is appended to `self.not_carried`.
        """
        indices = {self.rename_parameter(path): i for i, path in enumerate(saved_paths)}
        rows = [indices.get(normalize_parameter_path(path)) for path in initial_paths]
        self.not_carried += [
            f"{description} of {path!r}"
            for path, row in zip(initial_paths, rows, strict=True)
            if row is None
        ]
        return rows

    def report_differences(self) -> None:
        """Raises ValueError for unmatched saved data, or warns of other differences."""
        errors = []
        if self.unmatched_fields:
            errors.append(
                "The optimizer has no state that matches the saved "
                f"{_format_list(self.unmatched_fields.values())}. Check that both "
                "arguments are complete states of the same optimizer. To resume without "
                "those parts, pass "
                f"discard={sorted({*self.discard, *self.unmatched_fields})}."
            )
        if self.unmatched_parameters:
            errors.append(
                f"No parameter matches {_format_list(self.unmatched_parameters)}. For a "
                "renamed layer, pass renamed={'old/path': 'new/path'}. For a removed or "
                "reshaped one, pass renamed={'old/path': None}."
            )
        if errors:
            raise ValueError(" ".join(errors))
        sentences = list(dict.fromkeys(self.changes))
        if self.not_carried:
            sentences.append(f"Not carried over: {_format_list(self.not_carried)}.")
        if sentences:
            warnings.warn(" ".join(sentences), stacklevel=3)


def _format_list(descriptions: Iterable[str], limit: int = 12) -> str:
    unique = list(dict.fromkeys(descriptions))
    suffix = f"; and {len(unique) - limit} more" if len(unique) > limit else ""
    return "; ".join(unique[:limit]) + suffix
