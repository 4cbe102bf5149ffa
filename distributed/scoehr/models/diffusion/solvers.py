"""Solvers of the reverse process, which transport noise at t = 1 to data at t = 0."""

from itertools import pairwise

import torch
from torch import Tensor

from scoehr.config.model import SamplerConfig
from scoehr.models.diffusion.sde import VPSDE, VelocityFunction, compute_score
from scoehr.models.noise import NoiseSource

TIME_SCHEDULE_EXPONENT = 1.5
DEFAULT_ODE_STEP_COUNT = 8
DEFAULT_SDE_STEP_COUNT = 1000


def solve_reverse_process(
    velocity_function: VelocityFunction,
    x: Tensor,
    sde: VPSDE,
    config: SamplerConfig,
    noise: NoiseSource,
    is_unobserved: Tensor | None = None,
    default_ode_step_count: int = DEFAULT_ODE_STEP_COUNT,
) -> Tensor:
    """Return the state at t = 0.

    Args:
        velocity_function: The model's velocity field.
        x: The state at t = 1, shape (rows, size).
        sde: The noise schedule.
        config: Selects the solver and its step count.
        noise: The noise of the stochastic solvers.
        is_unobserved: A mask that broadcasts to `x`. Only these cells are updated. None updates all cells.
        default_ode_step_count: The ODE solver's step count if `config.steps` is None.
    """

    def compute_masked_velocity(x: Tensor, angle: Tensor) -> Tensor:
        velocity = velocity_function(x, angle)
        return velocity if is_unobserved is None else is_unobserved * velocity

    if config.method == "probability-flow":
        return solve_probability_flow_ode(compute_masked_velocity, x, sde, config.steps or default_ode_step_count)
    signal_to_noise = config.signal_to_noise if config.method == "predictor-corrector" else 0
    step_count = config.steps or DEFAULT_SDE_STEP_COUNT
    return solve_reverse_sde(velocity_function, x, sde, step_count, noise, signal_to_noise, is_unobserved)


def compute_schedule_angles(fractions: Tensor, sde: VPSDE) -> Tensor:
    """Map `fractions` in [0, 1] to angles of `sde`, more densely near the data, where fine detail is determined."""
    return sde.max_angle * fractions**TIME_SCHEDULE_EXPONENT


def solve_probability_flow_ode(velocity_function: VelocityFunction, x: Tensor, sde: VPSDE, step_count: int) -> Tensor:
    """Solve the probability-flow ODE, dx/dφ = v, by two-step Adams-Bashforth (second order).

    As a function of φ, the flow of standard normal data is stationary, so only non-normality causes solver error.

    Args:
        velocity_function: The model's velocity field.
        x: The state at t = 1, shape (rows, size).
        sde: The noise schedule.
        step_count: The number of steps. Each evaluates `velocity_function` once.
    """
    angles = compute_schedule_angles(torch.linspace(1, 0, step_count + 1), sde).tolist()
    previous_velocity: Tensor | None = None
    previous_step_size = 0.0
    for angle, next_angle in pairwise(angles):
        velocity = velocity_function(x, x.new_full((1, 1), angle))
        step_size = next_angle - angle
        x = x.add(velocity, alpha=step_size)
        if previous_velocity is not None:
            x = x.add(velocity - previous_velocity, alpha=step_size * step_size / (2 * previous_step_size))
        previous_velocity = velocity
        previous_step_size = step_size
    return x


def solve_reverse_sde(
    velocity_function: VelocityFunction,
    x: Tensor,
    sde: VPSDE,
    step_count: int,
    noise: NoiseSource,
    signal_to_noise: float,
    is_unobserved: Tensor | None,
) -> Tensor:
    """Solve dx = -β (x/2 + ∇ log p) dt + √β dw̄ (the paper's equations 2 and 8) backwards by Euler-Maruyama.

    Args:
        velocity_function: The model's velocity field.
        x: The state at t = 1, shape (rows, size).
        sde: The noise schedule.
        step_count: The number of steps. The last step adds no noise.
        noise: The source of the Brownian increments.
        signal_to_noise: If this ratio r is not 0, a Langevin corrector step of size 2 (r σ)² precedes each step. That
            is Song et al.'s step size with the score's norm taken as √size / σ, so that rows are independent.
        is_unobserved: A mask that broadcasts to `x`. Only these cells are updated. None updates all cells.
    """

    def predict_score(x: Tensor, angle: Tensor) -> Tensor:
        return compute_score(x, velocity_function(x, angle), angle)

    def apply_increment(x: Tensor, drift: Tensor, variance: Tensor) -> Tensor:
        increment = drift + variance.sqrt() * noise.sample_normal(x.shape[1])
        return x + (increment if is_unobserved is None else is_unobserved * increment)

    for remaining_steps in range(step_count, 0, -1):
        t = x.new_full((1, 1), remaining_steps / step_count)
        angle = sde.compute_angle(t)
        # β is evaluated at the step's midpoint. Otherwise, coarse steps overshoot near t = 0.
        beta_dt = sde.compute_beta(t - 0.5 / step_count) / step_count
        if signal_to_noise:
            corrector_step_size = 2 * (signal_to_noise * angle.sin()) ** 2
            x = apply_increment(x, corrector_step_size * predict_score(x, angle), 2 * corrector_step_size)
        x = apply_increment(x, beta_dt * (x / 2 + predict_score(x, angle)), beta_dt * (remaining_steps > 1))
    return x
