"""Finds transformations that are in the wrong order in an optimizer.

`find_order_problems` lists every transformation that may be misplaced, and `diagnose`
reports them. `check_transformation_order` raises only for an order that is certainly wrong.

A `Stage` is one transformation of the optimizer. Some transformations, such as
`dynamic_loss_scale`, restrict what may run before or after them. Each `_check_*` function
receives one of those as its argument `anchor`, and yields the transformations that violate
the restriction.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import optax

from optax_ext._clipping.skip import SkipState
from optax_ext._clipping.stats import ClipState
from optax_ext._gradients.upcasting import MasterWeightsState
from optax_ext._monitoring import stateless
from optax_ext._monitoring.stages import (
    Effect,
    Stage,
    is_chain,
    is_freeze_partition,
    iterate_stages,
)
from optax_ext._precision.loss_scale import LossScaleState
from optax_ext._precision.stochastic import LowPrecisionState, RoundingState
from optax_ext._rows.sparse_rows import LazyRowsState
from optax_ext._statistics.collect import StatisticsState
from optax_ext._utils import pytrees

# The fields of optax states that hold an average or a sum of squared gradients.
SECOND_MOMENT_FIELDS = ("nu", "sum_of_squares", "v", "v_row", "v_col", "exp_avg_sq")

# Maps each kind of ordering problem to two messages: what is wrong, and how to fix it.
# `{stage}` is replaced with a description of the misplaced transformation.
_MESSAGES = {
    "outside_loss_scale": (
        "{stage} stands outside dynamic_loss_scale, where the gradients are still "
        "multiplied by the loss scale and overflows have not been removed.",
        "Wrap the whole optimizer, as in dynamic_loss_scale(optax.chain(...)), or use "
        "stabilize_optimizer(optimizer, loss_scale=True).",
    ),
    "chained_after_accumulate": (
        "{stage} follows gradient accumulation, so it runs once for each micro-batch, "
        "mostly on zeros. Weight decay, momentum and schedules then run too often.",
        "Put it inside, as in accumulate(optax.chain(...), steps), or use "
        "stabilize_optimizer(optimizer, accumulation_steps=steps).",
    ),
    "chained_after_rounding": (
        "{stage} follows master_weights or round_stochastically. Their updates are exact "
        "distances between half-precision numbers, so a change is lost to rounding.",
        "Put it inside master_weights, or before round_stochastically.",
    ),
    "low_precision_moments": (
        "{stage} has half-precision second moments. They cannot decay, so the steps become "
        "too small when the gradient shrinks. round_stochastically does not prevent that.",
        "Wrap the optimizer in low_precision_state, or the chain in stabilize_optimizer, "
        "or call init with float32 parameters.",
    ),
    "chained_before_skip": (
        "{stage} comes before skip_spikes. If it clips or normalizes the gradient, spikes "
        "are not skipped. If it has moments, skipped gradients still reach them.",
        "Put it inside, as in skip_spikes(optax.chain(...)), or use stabilize_optimizer.",
    ),
    "chained_after_skip": (
        "{stage} follows a wrapper that skips steps. On a skipped step it receives zeros, "
        "so its moments decay and the parameters still move.",
        "Put it inside, as in skip_spikes(optax.chain(...)), or use stabilize_optimizer.",
    ),
}


class OrderProblem(NamedTuple):
    """A transformation that is, or may be, in the wrong position.

    Attributes:
        kind: The type of problem, a key of `_MESSAGES`. `diagnose` reports it as
            `Finding.kind`.
        name: The name of the transformation whose ordering requirement `stage` violates, or
            "params" if the problem concerns half-precision rounding.
        stage: The misplaced transformation.
        is_certain: Whether the state alone shows that the result is wrong.
        is_harmless: An optional test for a `stage` that has no state. It takes a
            `Behavior`, which describes what `stage` did to sample updates, and returns
            False if the order is wrong. It is None if sample updates cannot decide that.
        is_reported: Whether `diagnose` reports the problem.
    """

    kind: str
    name: str
    stage: Stage
    is_certain: bool = False
    is_harmless: Callable[[stateless.Behavior], bool] | None = None
    is_reported: bool = True

    def format_message(self) -> tuple[str, str]:
        """Returns a description of the problem, and the fix."""
        description, advice = _MESSAGES[self.kind]
        subject = f"A transformation with {type(self.stage.state).__name__}"
        if self.stage.effect is Effect.STATELESS:
            subject = "A stateless transformation (optax.scale, weight decay or the like)"
        return description.format(stage=subject), advice


def check_transformation_order(
    opt_state: Any, tx: optax.GradientTransformation | None = None, params: Any = None
) -> None:
    """Raises ValueError if the order of the transformations certainly gives a wrong result.

    Args:
        opt_state: The whole optimizer state, or an `nnx.Optimizer`.
        tx: The optimizer that created `opt_state`, or None. The state does not show what a
            stateless transformation, such as `optax.scale`, does. If `tx` is given, each
            one that may be misplaced is tested on sample updates. If `tx` is None,
            stateless transformations never cause an error.
        params: The model's parameters, or None. Changing the updates after
            `round_stochastically` is an error only if some parameters have half precision,
            and `params` shows whether they do. If None, that check is skipped.
    """
    for problem in find_order_problems(opt_state, params):
        is_wrong = problem.is_certain
        if tx is not None and problem.is_harmless is not None:
            behavior = stateless.measure_behavior(tx, problem.stage)
            is_wrong = behavior is not None and not problem.is_harmless(behavior)
        if is_wrong:
            raise ValueError(" ".join(problem.format_message()))


def find_order_problems(opt_state: Any, params: Any = None) -> Iterator[OrderProblem]:
    """Yields an `OrderProblem` for each transformation that is or may be misplaced.

    `params` are the model's parameters, or None. Only their dtypes are read.
    """
    stages = list(iterate_stages(opt_state))
    for anchor in stages:
        if isinstance(anchor.state, LossScaleState):
            yield from _check_loss_scale(anchor, stages)
            yield from _check_groups_of_loss_scale(anchor)
        if anchor.effect is Effect.ACCUMULATION:
            yield from _check_accumulation(anchor, stages)
        if isinstance(anchor.state, MasterWeightsState | RoundingState):
            yield from _check_rounded_updates(anchor, stages, params)
        if isinstance(anchor.state, RoundingState):
            yield from _check_second_moments(anchor, stages)
        if isinstance(anchor.state, SkipState | LossScaleState | optax.ApplyIfFiniteState):
            yield from _check_skipping(anchor, stages)


class _Neighbor(NamedTuple):
    """A transformation in the same chain as `anchor`, the transformation being checked.

    Attributes:
        stage: The transformation that runs before or after `anchor`.
        is_before: Whether `stage` runs before `anchor`.
        chain_index: The index, in both `stage.path` and `anchor.path`, of the innermost
            chain that contains both transformations.
        may_be_disjoint: Whether `stage` and `anchor` are each inside an `optax.masked`, so
            that they may act on different parameters.
    """

    stage: Stage
    is_before: bool
    chain_index: int
    may_be_disjoint: bool


def _find_neighbors(anchor: Stage, stages: list[Stage]) -> Iterator[_Neighbor]:
    """Yields a `_Neighbor` for each transformation that runs before or after `anchor`.

    `stages` lists all transformations of the optimizer, and `anchor` is one of them. A
    transformation is yielded if it and `anchor` are in different members of one chain.
    """
    is_before = True
    for stage in stages:
        is_before &= stage is not anchor
        links = enumerate(zip(anchor.path, stage.path, strict=False))
        index = next((i for i, (a, b) in links if a.key != b.key), None)
        if index is not None and is_chain(anchor.path[index].parent):
            are_masked = (x.is_masked(index) for x in (anchor, stage))
            yield _Neighbor(stage, is_before, index, all(are_masked))


def _find_followers(anchor: Stage, stages: list[Stage]) -> Iterator[_Neighbor]:
    """Yields the transformations in `stages` that receive the output of `anchor`.

    `anchor` is another transformation of the same optimizer. A later transformation is
    omitted if `optax.masked` may restrict it and `anchor` to different parameters.
    """
    neighbors = _find_neighbors(anchor, stages)
    return (x for x in neighbors if not (x.is_before or x.may_be_disjoint))


def _find_wrappers(anchor: Stage, stages: list[Stage]) -> Iterator[Stage]:
    """Yields the transformations in `stages` that wrap the transformation `anchor`."""
    return (x for x in stages if any(x.state is link.parent for link in anchor.path))


def _check_loss_scale(anchor: Stage, stages: list[Stage]) -> Iterator[OrderProblem]:
    """Yields the transformations in `stages` that belong inside `dynamic_loss_scale`.

    `anchor` is the `dynamic_loss_scale`. A transformation outside it may receive gradients
    that are still multiplied by the loss scale, or may treat the zeros that `anchor` emits
    after an overflow as a real gradient.
    """
    problem = OrderProblem("outside_loss_scale", anchor.name, anchor)
    for stage in _find_wrappers(anchor, stages):
        if stage.effect in (Effect.GUARD, Effect.ACCUMULATION):
            yield problem._replace(stage=stage, is_certain=True)
    for stage, is_before, _, may_be_disjoint in _find_neighbors(anchor, stages):
        if stage.effect is Effect.NONE:
            if is_before and isinstance(stage.state, StatisticsState):
                yield problem._replace(stage=stage)  # It measures scaled gradients.
        elif may_be_disjoint:
            # `stage` and `anchor` may act on different parameters. If `stage` is another
            # `dynamic_loss_scale`, or is inside one, then its gradients are unscaled there.
            # A separate call to this function checks that other wrapper.
            if isinstance(stage.state, LossScaleState) or stage.is_inside(LossScaleState):
                continue
            if stage.effect is Effect.STATELESS:
                yield problem._replace(
                    stage=stage, is_harmless=lambda x: not x.is_learning_rate
                )
            else:
                yield problem._replace(
                    stage=stage, is_certain=stage.effect is Effect.MOMENTUM
                )
        elif is_before and stage.effect is Effect.STATELESS:
            yield problem._replace(
                stage=stage, is_harmless=lambda x: x.commutes_with_scaling
            )
        elif is_before:
            is_certain = stage.effect not in (Effect.SCALING, Effect.UNKNOWN)
            yield problem._replace(stage=stage, is_certain=is_certain)
        elif stage.effect is Effect.ACCUMULATION:
            yield problem._replace(stage=stage, is_certain=True)


def _check_groups_of_loss_scale(anchor: Stage) -> Iterator[OrderProblem]:
    """Yields the branches of an `optax.partition` whose gradients are never unscaled.

    `anchor` is a `dynamic_loss_scale`. If it is inside one branch of a partition, the other
    branches also receive scaled gradients, and each needs a `dynamic_loss_scale` of its
    own.
    """
    problem = OrderProblem("outside_loss_scale", anchor.name, anchor)
    for index, link in enumerate(anchor.path):
        partition = link.parent
        if not isinstance(partition, optax.PartitionState) or is_freeze_partition(
            partition
        ):
            continue
        for label, group in partition.inner_states.items():
            path = (*anchor.path[:index], link._replace(key=label))
            members = [
                x for x in iterate_stages(group, path) if x.effect is not Effect.NONE
            ]
            if not members or any(isinstance(x.state, LossScaleState) for x in members):
                continue
            if [x.effect for x in members] == [Effect.STATELESS]:
                # A branch with a single stateless transformation is nearly always
                # `optax.set_to_zero`, which freezes its parameters and is harmless.
                yield problem._replace(
                    stage=members[0],
                    is_harmless=lambda x: x.returns_zeros,
                    is_reported=False,
                )
            else:
                yield problem._replace(stage=members[0], is_certain=True)


def _check_accumulation(anchor: Stage, stages: list[Stage]) -> Iterator[OrderProblem]:
    """Yields the transformations in `stages` that wrap or follow gradient accumulation.

    `anchor` is the accumulation. It emits zeros for all but the last micro-batch of a step,
    and a transformation outside it also runs on those calls.
    """
    problem = OrderProblem("chained_after_accumulate", anchor.name, anchor)
    for stage in _find_wrappers(anchor, stages):
        if stage.effect in (Effect.MOMENTUM, Effect.SCALING):
            yield problem._replace(stage=stage)
    for stage, _, chain_index, _ in _find_followers(anchor, stages):
        if stage.effect is Effect.NONE:
            continue
        # `anchor` emits zeros while it accumulates. They may be harmless to `stage` in two
        # cases. An enclosing `lazy_rows` ignores all-zero rows. An enclosing second
        # accumulation may add the zeros to a real update before it runs `stage`.
        may_ignore_zeros = stage.is_inside(LazyRowsState, chain_index) or any(
            x.effect is Effect.ACCUMULATION and len(x.path) > chain_index
            for x in _find_wrappers(stage, stages)
        )
        if stage.effect is Effect.STATELESS and not may_ignore_zeros:
            yield problem._replace(stage=stage, is_harmless=lambda x: x.preserves_zeros)
        else:
            is_certain = stage.effect is Effect.MOMENTUM and not may_ignore_zeros
            yield problem._replace(stage=stage, is_certain=is_certain)


def _check_rounded_updates(
    anchor: Stage, stages: list[Stage], params: Any
) -> Iterator[OrderProblem]:
    """Yields the transformations in `stages` that change already rounded updates.

    `anchor` is a `master_weights` or `round_stochastically`. It rounds the updates of
    half-precision parameters, so no later transformation may change them.
    """
    followers = [x.stage for x in _find_followers(anchor, stages)]
    # If another `round_stochastically` follows `anchor`, it rounds the changed updates
    # again, so there is no problem to report.
    if not followers or any(isinstance(x.state, RoundingState) for x in followers):
        return
    rounds = _has_half_precision_params(anchor, params)
    if rounds is False:
        return
    problem = OrderProblem("chained_after_rounding", "params", anchor)
    for stage in followers:
        if stage.effect is Effect.NONE or isinstance(stage.state, optax.ZeroNansState):
            continue
        if rounds and stage.effect is Effect.STATELESS:
            yield problem._replace(
                stage=stage,
                is_harmless=lambda x: x.preserves_small_updates or x.returns_zeros,
            )
        else:
            changes_updates = stage.effect not in (Effect.GUARD, Effect.UNKNOWN)
            yield problem._replace(stage=stage, is_certain=bool(rounds and changes_updates))


def _has_half_precision_params(anchor: Stage, params: Any) -> bool | None:
    """Returns whether `anchor` receives a half-precision parameter, or None if unknown.

    `anchor` is a `master_weights` or `round_stochastically` transformation.
    """
    if isinstance(anchor.state, MasterWeightsState):
        return bool(jax.tree.leaves(anchor.state.master))
    if params is None:
        return None
    flags = list(map(pytrees.is_low_precision, pytrees.get_inexact_leaves(params)))
    if not any(flags):
        return False
    sees_copies = any(
        isinstance(link.parent, MasterWeightsState) and jax.tree.leaves(link.parent.master)
        for link in anchor.path
    )
    sees_subset = anchor.is_inside(optax.MaskedState) and not all(flags)
    return None if sees_copies or sees_subset else True


def _check_second_moments(anchor: Stage, stages: list[Stage]) -> Iterator[OrderProblem]:
    """Yields the optimizers with half-precision second moments that run before `anchor`.

    `anchor` is a `round_stochastically` transformation. It rounds the updates, but not the
    optimizer's state. A half-precision second moment therefore still cannot decay, because
    each small decrease is lost to rounding.
    """
    for stage, is_before, _, may_be_disjoint in _find_neighbors(anchor, stages):
        if is_before and not may_be_disjoint and get_low_precision_moments(stage):
            yield OrderProblem("low_precision_moments", "params", stage, is_certain=True)


def get_low_precision_moments(stage: Stage) -> list[Any]:
    """Returns the trees of second moments in `stage` that have half-precision leaves.

    `stage` is one transformation, such as Adam. The result is empty if it is inside
    `low_precision_state`, whose stochastic rounding lets half-precision moments decay.
    """
    if stage.effect not in (Effect.MOMENTUM, Effect.SCALING):
        return []
    if stage.is_inside(LowPrecisionState):
        return []
    trees = [getattr(stage.state, field, None) for field in SECOND_MOMENT_FIELDS]
    return [x for x in trees if any(map(pytrees.is_low_precision, jax.tree.leaves(x)))]


def _check_skipping(anchor: Stage, stages: list[Stage]) -> Iterator[OrderProblem]:
    """Yields the transformations in `stages` that are misplaced around a skipping wrapper.

    `anchor` is a wrapper that skips steps, such as `skip_spikes`. A transformation before
    `skip_spikes` can hide gradient spikes from it, and one after `anchor` still runs on
    skipped steps. A user may intend either, so these problems are not marked as certain.

    The exception is a stateless transformation, such as weight decay, that follows
    `skip_spikes` while the optimizer with moments does not. It could change the parameters
    on a skipped step, although `parameters_moved` returns False. Its problem therefore has
    an `is_harmless` test, and causes an error if that test fails.
    """
    followers = [x.stage for x in _find_followers(anchor, stages)]
    if isinstance(anchor.state, SkipState) and all(
        x.effect is not Effect.MOMENTUM for x in followers
    ):
        for stage in (x for x in followers if x.effect is Effect.STATELESS):
            yield OrderProblem(
                "chained_after_skip",
                anchor.name,
                stage,
                is_harmless=lambda x: x.preserves_zeros,
                is_reported=False,
            )
    for stage, is_before, chain_index, may_be_disjoint in _find_neighbors(anchor, stages):
        if may_be_disjoint:
            continue
        has_momentum = stage.effect is Effect.MOMENTUM
        if is_before and isinstance(anchor.state, SkipState):
            # A stateless transformation inside `optax.masked` is usually `optax.freeze`,
            # which is correct before `skip_spikes`, so it is not reported.
            is_masked = stage.is_inside(optax.MaskedState, chain_index)
            may_clip = stage.effect is Effect.STATELESS and not is_masked
            if has_momentum or may_clip or isinstance(stage.state, ClipState):
                yield OrderProblem("chained_before_skip", anchor.name, stage)
        elif not is_before and has_momentum:
            yield OrderProblem("chained_after_skip", anchor.name, stage)
