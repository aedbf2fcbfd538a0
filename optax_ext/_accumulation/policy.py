"""Window policies, which decide when `accumulate` runs its inner optimizer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ext._utils import validation


class Window(NamedTuple):
    """The counts and weights that a `WindowPolicy` receives. All fields are scalars.

    A window is the sequence of micro-batches that are accumulated for one optimizer step.

    Attributes:
        step_count: The number of times the inner optimizer ran before this window.
        weight_before: The total weight of all earlier windows.
        micro_step: The number of micro-batches in this window, including dropped ones.
        contributors: The number of micro-batches in this window that have a finite
            gradient and a positive weight.
        weight: The total weight of those micro-batches.
    """

    step_count: jax.Array
    weight_before: jax.Array
    micro_step: jax.Array
    contributors: jax.Array
    weight: jax.Array


class WindowNorms(NamedTuple):
    """Squared gradient norms of the micro-batches of one optimizer step, in float32.

    Attributes:
        mean_of_squares: The weighted mean of the micro-batches' squared norms.
        square_of_mean: The squared norm of their weighted mean gradient.
    """

    mean_of_squares: jax.Array
    square_of_mean: jax.Array


def _init_default_state() -> jax.Array:
    # A stateless policy stores an unused int32 scalar, which matches the state of
    # `by_rules`. A checkpoint can then be restored after a switch between these policies.
    return jnp.zeros((), jnp.int32)


def _keep_state(state: Any, window: Window, norms: WindowNorms | None) -> Any:
    return state


class WindowPolicy(NamedTuple):
    """Decides when a window of `accumulate` closes.

    A window is the sequence of micro-batches that are accumulated for one optimizer step.
    When the window closes, the inner optimizer runs.

    Attributes:
        gauge: A function of the policy's state and the `Window` that returns
            `(reached, target)`, both in the same unit. The window closes when
            `reached >= target`. It is also called on empty windows, to report the target.
        init: A function without arguments that returns the policy's state, a pytree of
            arrays. If the state has a `metrics()` method, `ox.metrics` includes the dict
            that it returns.
        update: A function that returns the new state each time the inner optimizer runs.
            It receives the state, the complete `Window`, and its `WindowNorms`, which are
            None unless `needs_norms` is set.
        needs_weight: Whether `accumulate` raises an error for a call without `weight=`.
        needs_norms: Whether to compute `WindowNorms`, which reads the accumulated gradient
            one more time per window.
        name: Identifies the policy in a checkpoint. A state that was saved by a policy with
            another name is not restored into this one.

    Examples:
        Close a window after four valid micro-batches, not counting dropped ones:

        >>> import optax, optax_ext as ox
        >>> policy = ox.WindowPolicy(lambda state, window: (window.contributors, 4))
        >>> tx = ox.accumulate(optax.adam(1e-3), policy)
    """

    gauge: Callable[[Any, Window], tuple[ArrayLike, ArrayLike]]
    init: Callable[[], Any] = _init_default_state
    update: Callable[[Any, Window, Any], Any] = _keep_state
    needs_weight: bool = False
    needs_norms: bool = False
    name: str = "custom"


def get_policy_state_name(policy: WindowPolicy) -> str:
    """Returns the name under which checkpoints record the type of `policy`'s state."""
    return "steps" if policy.init is _init_default_state else policy.name


def by_rules(
    initial: int, *rules: tuple[Callable[[jax.Array], ArrayLike], int]
) -> WindowPolicy:
    """Returns a policy that selects the number of micro-batches per step with `rules`.

    That number is called the window length. The first rule whose condition is true sets it.
    If no condition is true, the previous length is kept. If the conditions have the form
    `step >= n`, list the rule with the largest `n` first.

    Args:
        initial: The window length until the condition of some rule is true.
        *rules: Pairs `(condition, steps)`. A condition is a function of `step_count`, which
            is traced under `jit`, so combine tests with `&` and `|` instead of `and` and
            `or`.

    Returns:
        A policy for the `steps` argument of `accumulate`.

    Examples:
        >>> import optax, optax_ext as ox
        >>> steps = ox.by_rules(2, (lambda s: s >= 2000, 16), (lambda s: s >= 500, 8))
        >>> tx = ox.accumulate(optax.adam(1e-3), steps)
    """
    initial = validation.check_integer("initial", initial, at_least=1)
    conditions, lengths = [], []
    for index, rule in enumerate(rules):
        if not (isinstance(rule, tuple | list) and len(rule) == 2 and callable(rule[0])):
            raise ValueError(f"rules[{index}] must be (condition, steps), got {rule!r}.")
        conditions.append(rule[0])
        lengths.append(
            validation.check_integer(f"steps of rules[{index}]", rule[1], at_least=1)
        )

    def apply_rules(length: jax.Array, window: Window, norms: None = None) -> jax.Array:
        """Returns the micro-batch count of the first rule whose condition is true.

        If no condition is true, it returns `length`, the previously selected count.
        `length` is 0 if no condition has ever been true.
        """
        # `length` may come from a checkpoint that was saved with different rules, so it is
        # capped at the largest value in `initial` and the current `rules`.
        max_length = jnp.stack(list(map(round_window_length, [initial, *lengths]))).max()
        length = jnp.minimum(length, max_length)
        for index in reversed(range(len(rules))):
            name = f"The condition of rules[{index}]"
            result = validation.evaluate_at_step(name, conditions[index], window.step_count)
            is_true = validation.check_scalar(name, result)
            length = jnp.where(is_true, round_window_length(lengths[index]), length)
        return length

    def gauge_fn(state: jax.Array, window: Window) -> tuple[jax.Array, jax.Array]:
        length = apply_rules(state, window)
        return window.micro_step, jnp.where(
            length > 0, length, round_window_length(initial)
        )

    return WindowPolicy(gauge_fn, update=apply_rules)


def by_weight(budget: validation.Scalar | optax.Schedule) -> WindowPolicy:
    """Runs an optimizer step when the accumulated weight, such as tokens, reaches `budget`.

    The micro-batches that are accumulated for one step are called a window.

    Weight in excess of `budget` is not carried over to the next window. A dropped
    micro-batch adds no weight.

    Args:
        budget: A number, or a schedule whose argument is the total weight of all earlier
            windows, as a float32.

    Returns:
        A policy for the `steps` argument of `accumulate`, which then requires `weight=`.

    Examples:
        Grow the batch from 500,000 to 4 million tokens over the first 10 billion tokens:

        >>> import optax, optax_ext as ox
        >>> tx = ox.accumulate(optax.adam(1e-3), ox.by_weight(ox.linear(5e5, 4e6, 1e10)))
    """
    if not callable(budget):
        budget = validation.check_number("budget", budget, above=0)

    def gauge_fn(state: Any, window: Window) -> tuple[jax.Array, jax.Array]:
        target = budget(window.weight_before) if callable(budget) else budget
        return window.weight, validation.check_scalar("budget", target, jnp.float32)

    return WindowPolicy(gauge_fn, needs_weight=True)


def convert_to_policy(steps: Any) -> WindowPolicy:
    """Validates the `steps` argument of `accumulate`, and returns it as a policy."""
    validation.check_not_factory("steps", steps, WindowPolicy)
    if isinstance(steps, WindowPolicy):
        return steps
    if isinstance(steps, jax.Array):
        # `optax.inject_hyperparams` passes a schedule's value, which may be fractional.
        validation.check_number("steps", steps, above=0)
    elif not callable(steps):
        steps = validation.check_integer("steps", steps, at_least=1)

    def gauge_fn(state: Any, window: Window) -> tuple[jax.Array, jax.Array]:
        target = (
            validation.evaluate_at_step("steps", steps, window.step_count)
            if callable(steps)
            else steps
        )
        return window.micro_step, round_window_length(target)

    return WindowPolicy(gauge_fn)


def round_window_length(target: ArrayLike) -> jax.Array:
    """Rounds `target`, a number of micro-batches, up to an int32 of at least 1.

    A `target` that exceeds an integer by less than 0.001 is rounded down instead, to allow
    for floating-point error. For example, 3.0000002 gives 3.
    """
    target = validation.check_scalar("steps", target)
    if jnp.issubdtype(target.dtype, jnp.floating):
        target = jnp.ceil(target.astype(jnp.float32) - 1e-3)
    return jnp.maximum(target.astype(jnp.int32), 1)
