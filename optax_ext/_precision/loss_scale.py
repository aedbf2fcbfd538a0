"""Dynamic loss scaling, which keeps float16 gradients within their range."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext._gradients import step_counters, wrapping
from optax_ext._gradients.named import create_named_transformation
from optax_ext._gradients.norms import compute_norm
from optax_ext._gradients.upcasting import init_upcast_state
from optax_ext._utils import counters, pytrees, shards, states, validation
from optax_ext._xla.hints import create_unshared_zero

# The upper limit of the loss scale. Gradients that are bfloat16 or zero never overflow, so
# without a limit the scale would grow until the scaled loss itself overflowed.
_MAX_SCALE = 2.0**32
DEFAULT_INITIAL_SCALE, DEFAULT_GROWTH_INTERVAL = 2.0**15, 2000


class LossScaleState(NamedTuple):
    """State of `dynamic_loss_scale`, which stores it in a dict under its `name`.

    Attributes:
        step: The number of calls so far.
        scale: The factor by which the next loss must be multiplied.
        finite_steps: The number of calls to `update` since `scale` last doubled or a
            gradient last overflowed.
        last_peak: The scale just after it last grew, or the initial scale.
        inner_ran: Whether the last call ran the inner optimizer.
        nonfinite: The total and consecutive counts of gradients that held NaN or inf.
        inner_state: The inner optimizer's state.
    """

    step: jax.Array
    scale: jax.Array
    finite_steps: jax.Array
    last_peak: jax.Array
    inner_ran: jax.Array
    nonfinite: counters.NonfiniteCounts
    inner_state: optax.OptState


def dynamic_loss_scale(
    inner: optax.GradientTransformation,
    *,
    initial: validation.Scalar = DEFAULT_INITIAL_SCALE,
    growth_interval: int = DEFAULT_GROWTH_INTERVAL,
    axis_name: shards.AxisName = None,
    name: str = "loss_scale",
) -> optax.GradientTransformationExtraArgs:
    """Unscales the gradients of `loss * loss_scale(state)`, and adapts the scale.

    This must be the outermost transformation. It divides the gradients by the loss scale in
    float32, and passes them to `inner`. A gradient that holds NaN or inf counts as an
    overflow, which halves the scale. After `growth_interval` calls without an overflow, the
    scale doubles, up to 2^32.

    | If `inner` has | A gradient that overflows |
    |---|---|
    | no accumulation | is skipped: the moments do not change, and schedules advance |
    | `accumulate` | counts toward the window's length, and is dropped with its weight |
    | `optax.MultiSteps` | is accumulated as zeros |

    A window is the micro-batches that `accumulate` combines into one step. If all of them
    overflow, that step is skipped.

    Args:
        inner: The whole optimizer. Its `init` receives the parameters in at least float32.
            Its `update` receives all extra arguments, so the extra argument `value` must be
            the unscaled loss.
        initial: The first scale. The scale never falls below the smaller of this and 1.
        growth_interval: The number of calls without an overflow that doubles the scale.
        axis_name: The manual mesh axes over which the leaves are sharded.
        name: The prefix of this transformation's keys in `metrics`. The function
            `loss_scale` also finds the transformation by this name.

    Returns:
        A gradient transformation. Its updates are at least float32.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> tx = ox.dynamic_loss_scale(optax.sgd(1.0))
        >>> state = tx.init(jnp.zeros(1))
        >>> for _ in range(2):
        ...     grads = jnp.float16(jnp.array([3.0]) * ox.loss_scale(state))
        ...     updates, state = tx.update(grads, state)
        ...     print(updates, ox.loss_scale(state))
        [0.] 16384.0
        [-3.] 16384.0

    References:
        Micikevicius et al., Mixed Precision Training, 2018.
    """
    return create_loss_scaling(inner, initial, growth_interval, axis_name, name)


def create_loss_scaling(
    inner: optax.GradientTransformation,
    initial: validation.Scalar,
    growth_interval: int = DEFAULT_GROWTH_INTERVAL,
    axis_name: shards.AxisName = None,
    name: str = "loss_scale",
    *,
    inner_skips_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Builds `dynamic_loss_scale(inner)`.

    Set `inner_skips_nonfinite` if `inner` skips non-finite gradients by itself. A gradient
    that overflowed is then still passed to `inner`, so that statistics collected in `inner`
    can show which leaves overflowed.
    """
    optimizer = wrapping.check_transformation(inner)
    initial = validation.check_number(
        "initial", initial, at_least=1 / _MAX_SCALE, at_most=_MAX_SCALE
    )
    growth_interval = validation.check_integer(
        "growth_interval", growth_interval, at_least=1
    )

    def init(params: optax.Params) -> LossScaleState:
        return LossScaleState(
            step=counters.create_counter(),
            scale=jnp.array(initial, jnp.float32),
            finite_steps=counters.create_counter(),
            last_peak=jnp.array(initial, jnp.float32),
            inner_ran=jnp.zeros((), bool),
            nonfinite=counters.NonfiniteCounts.create_zero(),
            inner_state=init_upcast_state(optimizer, params),
        )

    def update(updates: Any, state: LossScaleState, params: Any, **extra_args: Any) -> Any:
        scaled_leaves = jax.lax.stop_gradient(pytrees.get_inexact_leaves(updates))
        finite = compute_norm(scaled_leaves, axes=shards.to_axes(axis_name)).finite
        upcast = pytrees.upcast_tree(pytrees.cast_to_update_dtypes(updates, params))
        grads = pytrees.replace_inexact_leaves(
            updates,
            (
                x * (1 / state.scale).astype(x.dtype)
                for x in pytrees.get_inexact_leaves(upcast)
            ),
        )
        # A batch of weight 0 is padding. A NaN in its gradient is not caused by the loss
        # scale, so it must not lower the scale.
        weight = extra_args.get("weight")
        weight = validation.check_scalar(
            "weight", 1 if weight is None else weight, "float32"
        )
        is_padding = weight == 0

        call = wrapping.InnerUpdate(optimizer, params, extra_args)
        accumulates = any(
            states.find_nodes(state.inner_state, wrapping.is_accumulation_state)
        )
        if accumulates:
            updates, inner_state = _update_accumulating(
                call, grads, state.inner_state, finite
            )
            inner_state = _advance_empty_windows(
                ~finite & ~is_padding, inner_state, extra_args
            )
        elif inner_skips_nonfinite:
            updates, inner_state = call(grads, state.inner_state)
        else:
            updates, inner_state = wrapping.update_conditionally(
                finite, call, grads, state.inner_state
            )
            inner_state = step_counters.advance_if_skipped(~finite, inner_state, extra_args)

        new_state = _adjust_scale(
            state._replace(inner_state=None),
            finite,
            is_padding,
            jnp.asarray(growth_interval, jnp.float32),
            jnp.asarray(initial, jnp.float32),
        )
        return updates, new_state._replace(
            inner_ran=finite | accumulates, inner_state=inner_state
        )

    return create_named_transformation(name, LossScaleState, init, update)


def _update_accumulating(
    call: wrapping.InnerUpdate, grads: Any, inner_state: optax.OptState, finite: jax.Array
) -> tuple[optax.Updates, optax.OptState]:
    """Runs an accumulating optimizer, with zeros in place of `grads` if `finite` is false.

    The optimizer is called even after an overflow, because it counts its calls to decide
    which micro-batches form one step. Omitting a call would shift all later steps by one
    micro-batch. The extra argument `overflowed` tells `accumulate` not to count the weight
    of this micro-batch.
    """
    _check_all_groups_accumulate(inner_state)
    leaves = pytrees.get_inexact_leaves(grads)
    grads = pytrees.replace_inexact_leaves(
        grads, (jnp.where(finite, x, create_unshared_zero(x)) for x in leaves)
    )
    call = call._replace(extra_args=call.extra_args | {"overflowed": ~finite})
    return call(grads, inner_state)


def _check_all_groups_accumulate(opt_state: optax.OptState) -> None:
    """Raises ValueError if a stateful branch of an `optax.partition` does not accumulate.

    After an overflow, an optimizer that accumulates is called with zeros. A branch without
    accumulation would treat those zeros as a real gradient.
    """
    nodes = jax.tree.leaves(
        opt_state,
        is_leaf=lambda x: (
            isinstance(x, optax.MaskedState) or wrapping.is_accumulation_state(x)
        ),
    )
    for group in (x for x in nodes if isinstance(x, optax.MaskedState)):
        if jax.tree.leaves(group) and not any(
            states.find_nodes(group, wrapping.is_accumulation_state)
        ):
            raise ValueError(
                "Only some parts of the partition inside dynamic_loss_scale accumulate. "
                "Wrap each other part in accumulate(part, 1), so that it skips overflows."
            )


def _advance_empty_windows(
    overflowed: jax.Array, opt_state: optax.OptState, extra_args: dict[str, Any]
) -> optax.OptState:
    """Increments the schedule counters in `opt_state` if overflows caused a skipped step.

    `accumulate` drops each micro-batch that overflows. If it drops all micro-batches of a
    step, it does not run its inner optimizer, whose schedules would then be one step late.
    Incrementing their counters keeps the learning rate the same as without accumulation.

    `overflowed` is whether the current micro-batch overflowed. Returns the new `opt_state`.
    """

    def advance_node(node: Any) -> Any:
        if isinstance(node, optax.MultiStepsState | optax.ApplyEvery):
            # These optax wrappers treat the zeros that replace an overflowed gradient as a
            # real gradient, so their schedules have already advanced.
            return node
        if not wrapping.is_accumulation_state(node):
            return node
        skipped = overflowed & (node.window_totals.micro_step == 0) & ~node.has_updated
        inner_state = step_counters.advance_if_skipped(
            skipped, node.inner_state, extra_args
        )
        return node._replace(inner_state=inner_state)

    return jax.tree.map(advance_node, opt_state, is_leaf=wrapping.is_accumulation_state)


@jax.jit
def _adjust_scale(
    state: LossScaleState,
    finite: jax.Array,
    is_padding: jax.Array,
    growth_interval: jax.Array,
    initial_scale: jax.Array,
) -> LossScaleState:
    """Returns `state` with the loss scale and the counters updated for one gradient.

    `finite` is whether the gradient had no overflow. If `is_padding` is true, the batch had
    a weight of 0, and only `step` changes.
    """
    finite_steps = jnp.where(finite, counters.increment_counter(state.finite_steps), 0)
    grows = finite_steps.astype(growth_interval.dtype) >= growth_interval
    # The minimum scale is normally `min(initial_scale, 1)`, but a scale that was restored
    # from a checkpoint may be lower. `min_scale` is capped at `state.scale` so that an
    # overflow never increases such a scale.
    min_scale = jnp.minimum(jnp.minimum(initial_scale, 1), state.scale)
    halved = jnp.maximum(state.scale / 2, min_scale)
    doubled = jnp.minimum(state.scale * 2, _MAX_SCALE)
    new_state = state._replace(
        scale=jnp.where(grows, doubled, jnp.where(finite, state.scale, halved)),
        finite_steps=jnp.where(grows, 0, finite_steps),
        last_peak=jnp.where(grows, doubled, state.last_peak),
        nonfinite=state.nonfinite.record_step(finite),
    )
    return optax.tree.where(is_padding, state, new_state)._replace(
        step=counters.increment_counter(state.step)
    )


def get_loss_scale_metrics(state: LossScaleState) -> dict[str, jax.Array]:
    values = {"scale": state.scale, "finite_steps": state.finite_steps}
    return states.copy_tree(values | state.nonfinite._asdict())
