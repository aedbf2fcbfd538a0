"""The elementary schedules: constants, ramps between two values, and decays."""

import dataclasses
import math
from typing import Any, Literal

from optax_ext._schedules import counts
from optax_ext._schedules.base import BuiltinSchedule, check_static_integer
from optax_ext._utils import validation

Shape = Literal["linear", "cosine", "1-sqrt"]


class constant(BuiltinSchedule, kind="constant"):
    """Returns `value` at every count."""

    value: float

    def __post_init__(self) -> None:
        self.normalize_fields(validation.check_number, "value")

    def compute_value(self, count: Any) -> Any:
        return self.value


class Ramp(BuiltinSchedule):
    """The base class of schedules that move from `initial` to `final` in `steps` steps."""

    initial: float
    final: float
    steps: int

    def __post_init__(self) -> None:
        self.normalize_fields(validation.check_number, "initial", "final")
        self.normalize_fields(check_static_integer, "steps", at_least=0)

    def compute_value(self, count: Any) -> Any:
        return interpolate_values(
            self.initial, self.final, self.steps, count, self.compute_curve
        )

    def compute_curve(self, elapsed: Any, remaining: Any) -> tuple[Any, Any]:
        """Defines the ramp's shape from the `elapsed` and `remaining` fractions of `steps`.

        Returns whether the value is nearer to `initial` than to `final`, and its distance
        from the nearer endpoint as a fraction of `final - initial`.
        """
        return _compute_linear_curve(elapsed, remaining)


class linear(Ramp, kind="linear"):
    """A straight line from `initial` at count 0 to `final` at count `steps` and after.

    With `steps=0` it is `final` from the start.

    Examples:
        >>> import optax_ext as ox
        >>> warmup = ox.linear(0.0, 1.0, 100)
        >>> warmup(0), warmup(25), warmup(1000)
        (0.0, 0.25, 1.0)
    """


class cosine(Ramp, kind="cosine"):
    """Half a cosine from `initial` at count 0 to `final` at count `steps` and after.

    Examples:
        >>> import optax_ext as ox
        >>> round(ox.cosine(1.0, 0.0, 90)(30), 6)
        0.75

    References:
        Loshchilov and Hutter, SGDR: Stochastic Gradient Descent with Warm Restarts, 2017.
    """

    def __post_init__(self) -> None:
        # `optax.cosine_decay_schedule` takes the number of steps as its second argument.
        # Without this check, `cosine(3e-4, 10_000, 0.0)` would be a constant learning rate
        # of 10,000.
        is_final_a_step_count = isinstance(self.final, int) and self.final > 1
        if is_final_a_step_count and isinstance(self.steps, float) and self.steps <= 1:
            raise ValueError(
                f"cosine got final={self.final} and steps={self.steps}. Unlike optax's, "
                "its order is cosine(initial, final, steps)."
            )
        super().__post_init__()

    def compute_curve(self, elapsed: Any, remaining: Any) -> tuple[Any, Any]:
        return _compute_cosine_curve(elapsed, remaining)


class polynomial(Ramp, kind="polynomial"):
    """Moves from `initial` to `final` along a power curve, and then stays at `final`.

    Until `count` reaches `steps`, the value is
    `final + (initial - final) * (1 - count / steps) ** power`.

    Examples:
        >>> import optax_ext as ox
        >>> root = ox.polynomial(1.0, 0.0, 100, power=0.5)
        >>> round(root(75), 6), root(100)
        (0.5, 0.0)
    """

    power: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.normalize_fields(validation.check_number, "power", above=0)

    def compute_curve(self, elapsed: Any, remaining: Any) -> tuple[Any, Any]:
        xp = counts.get_namespace(elapsed, self.power)
        # `early` and `late` both compute log(remaining). `early` is accurate in the first
        # half of the ramp, and `late` in the second half.
        early = xp.log1p(-xp.minimum(elapsed, 0.5))
        late = xp.log(xp.where(remaining > 0, remaining, 1))
        exponent = self.power * xp.where(elapsed < remaining, early, late)
        return _compute_linear_curve(
            xp.abs(xp.expm1(exponent)), xp.where(remaining > 0, xp.exp(exponent), 0)
        )


class warmup_stable_decay(BuiltinSchedule, kind="warmup_stable_decay"):
    """Rises linearly from 0 to `peak`, stays constant, and then decays to `final`.

    The three phases last `warmup_steps`, `stable_steps` and `decay_steps`, any of which may
    be 0. The `shape` of the decay is `"linear"`, `"cosine"` or `"1-sqrt"`. The last is
    `1 - sqrt(t)`, where `t` is the elapsed fraction of the decay. `final` and `shape` are
    keyword-only.

    Examples:
        >>> import optax_ext as ox
        >>> schedule = ox.warmup_stable_decay(1.0, 10, 70, 20)
        >>> [schedule(count) for count in (5, 10, 80, 90, 100)]
        [0.5, 1.0, 1.0, 0.5, 0.0]

    References:
        Hu et al., MiniCPM: Unveiling the Potential of Small Language Models with
        Scalable Training Strategies, 2024.

        Hägele et al., Scaling Laws and Compute-Optimal Training Beyond Fixed Training
        Durations, 2024.
    """

    peak: float
    warmup_steps: int
    stable_steps: int
    decay_steps: int
    final: float = dataclasses.field(default=0.0, kw_only=True)
    shape: Shape = dataclasses.field(
        default="linear", kw_only=True, metadata={"since_version": 2}
    )

    def __post_init__(self) -> None:
        self.normalize_fields(validation.check_number, "peak", "final")
        self.normalize_fields(
            check_static_integer, "warmup_steps", "stable_steps", "decay_steps", at_least=0
        )
        validation.check_choice("shape", self.shape, DECAY_CURVES)

    def compute_value(self, count: Any) -> Any:
        start = self.warmup_steps + self.stable_steps
        decay_count = counts.count_steps_since(count, start)
        return counts.select_where(
            counts.has_reached(count, start),
            interpolate_values(
                self.peak,
                self.final,
                self.decay_steps,
                decay_count,
                DECAY_CURVES[self.shape],
            ),
            interpolate_values(0.0, self.peak, self.warmup_steps, count),
        )


def _compute_linear_curve(elapsed: Any, remaining: Any) -> tuple[Any, Any]:
    return elapsed < remaining, counts.get_namespace(elapsed, remaining).minimum(
        elapsed, remaining
    )


def _compute_cosine_curve(elapsed: Any, remaining: Any) -> tuple[Any, Any]:
    # `sin(x / 2)**2` equals `(1 - cos(x)) / 2`. The sine form is used because the cosine
    # form rounds to 0 for small `x`, which would end a decay well before its last step.
    is_near_initial, fraction = _compute_linear_curve(elapsed, remaining)
    sine = counts.get_namespace(fraction).sin(math.pi / 2 * fraction)
    return is_near_initial, sine**2


def _compute_sqrt_curve(elapsed: Any, remaining: Any) -> tuple[Any, Any]:
    progress = counts.get_namespace(elapsed).sqrt(elapsed)
    # `remaining / (1 + progress)` equals `1 - progress`, but stays accurate when `progress`
    # is close to 1.
    return _compute_linear_curve(progress, remaining / (1 + progress))


DECAY_CURVES = {
    "linear": _compute_linear_curve,
    "cosine": _compute_cosine_curve,
    "1-sqrt": _compute_sqrt_curve,
}


def interpolate_values(
    initial: Any, final: Any, steps: int, count: Any, curve: Any = _compute_linear_curve
) -> Any:
    """Returns the value at `count` of a ramp from `initial` to `final` in `steps` steps.

    The value is computed as an offset from the nearer endpoint. That makes both endpoints
    exact, and keeps the values next to them accurate in float32.

    `curve` takes the elapsed and remaining fractions of `steps`. It returns whether the
    value is nearer to `initial`, and its distance from the nearer endpoint as a fraction of
    `final - initial`.
    """
    if steps == 0:
        return final
    elapsed = counts.to_float(count) / float(steps)
    remaining = counts.to_float(counts.count_steps_until(count, steps)) / float(steps)
    is_near_initial, fraction = curve(elapsed, remaining)
    offset = (final - initial) * fraction
    return counts.select_where(is_near_initial, initial + offset, final - offset)


class exponential(BuiltinSchedule, kind="exponential"):
    """`initial * decay_rate ** count`. It grows if `decay_rate` is above 1.

    Examples:
        >>> import optax_ext as ox
        >>> round(ox.exponential(1.0, 0.999999)(1_000_000), 4)
        0.3679
    """

    initial: float
    decay_rate: float

    def __post_init__(self) -> None:
        self.normalize_fields(validation.check_number, "initial")
        self.normalize_fields(validation.check_number, "decay_rate", at_least=0)

    def compute_value(self, count: Any) -> Any:
        return self.initial * compute_power(self.decay_rate, count)


class step_decay(BuiltinSchedule, kind="step_decay"):
    """`initial * decay_rate ** (count // step_size)`.

    Examples:
        >>> import optax_ext as ox
        >>> schedule = ox.step_decay(1.0, 30, decay_rate=0.5)
        >>> schedule(29), schedule(30), schedule(60)
        (1.0, 0.5, 0.25)
    """

    initial: float
    step_size: int
    decay_rate: float = 0.1

    def __post_init__(self) -> None:
        self.normalize_fields(validation.check_number, "initial")
        self.normalize_fields(check_static_integer, "step_size", at_least=1)
        self.normalize_fields(validation.check_number, "decay_rate", at_least=0)

    def compute_value(self, count: Any) -> Any:
        periods, _ = counts.divide_count(count, self.step_size)
        return self.initial * compute_power(self.decay_rate, periods)


class noam(BuiltinSchedule, kind="noam"):
    """Warms up linearly, and then decays as the inverse square root of the step count.

    With `n = count + 1` it is
    `factor * model_size**-0.5 * min(n**-0.5, n * warmup_steps**-1.5)`.

    Examples:
        >>> import optax_ext as ox
        >>> round(ox.noam(1.0)(3999), 6)
        0.000699

    References:
        Vaswani et al., Attention Is All You Need, 2017.
    """

    factor: float
    warmup_steps: int = 4000
    model_size: int = 512

    def __post_init__(self) -> None:
        self.normalize_fields(validation.check_number, "factor")
        self.normalize_fields(check_static_integer, "warmup_steps", at_least=0)
        self.normalize_fields(check_static_integer, "model_size", at_least=1)

    def compute_value(self, count: Any) -> Any:
        xp, n = counts.get_namespace(count), counts.to_float(count) + 1
        warmup = n * max(self.warmup_steps, 1) ** -1.5
        return self.factor * self.model_size**-0.5 * xp.minimum(1 / xp.sqrt(n), warmup)


def compute_power(rate: Any, count: Any) -> Any:
    """Returns `rate ** count`, without first rounding a rate near 1 to float32."""
    count = counts.to_float(count)
    if validation.is_traced(rate) or not validation.is_traced(count):
        return rate**count
    if rate == 0:
        return counts.to_float(count == 0)
    return counts.get_namespace(count).exp(count * math.log(rate))
