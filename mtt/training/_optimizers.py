"""The default optimiser, and the checks on any other."""

import optax

from mtt._util.checks import check_positive, describe

Rate = float | optax.Schedule | None
Optimizer = optax.GradientTransformation

_PEAK = 3e-3


def optimizer_of(given: object, learning_rate: Rate, first: int, steps: int) -> Optimizer:
    """The user's optimiser, or else the default one for `steps` steps after the `first`."""
    if given is None:
        if not callable(learning_rate):
            peak = _PEAK if learning_rate is None else learning_rate
            learning_rate = _warm_up_and_decay(peak, first, steps)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate))
    if isinstance(given, optax.MultiSteps):
        given = given.gradient_transformation()
    if not isinstance(given, Optimizer):
        raise ValueError(f"optimizer must be one such as optax.adam(1e-3), got {describe(given)}.")
    if learning_rate is not None:
        raise ValueError("learning_rate is for the default optimiser. Set the rate in your own.")
    return given


def _warm_up_and_decay(peak: float, first: int, steps: int) -> optax.Schedule:
    check_positive(learning_rate=peak)
    warmup = steps // 10
    schedule = optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, steps)
    return lambda count: schedule(count - first)


def some_rates(learning_rate: Rate, steps: int) -> list[str]:
    """The rate at some steps, to fewer digits than machines differ in."""
    if callable(learning_rate):
        rates = [learning_rate(steps * i // 16) for i in range(16)]
    else:
        rates = [learning_rate or 0]
    return [f"{float(rate):.4g}" for rate in rates]  # pyright: ignore[reportArgumentType]
