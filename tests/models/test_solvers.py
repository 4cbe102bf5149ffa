"""The SDE and its solvers, on a mixture of two Gaussians whose score is known at every time."""

import math

import pytest
import torch
from scipy.stats import kstest, norm

from scoehr import Synthesizer
from scoehr.config.model import SamplerConfig
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.models.diffusion.sde import VPSDE, compute_score, perturb_data
from scoehr.models.diffusion.solvers import solve_probability_flow_ode, solve_reverse_process
from scoehr.models.noise import NoiseSource

SDE = VPSDE()
WEIGHTS = torch.tensor([0.3, 0.7])
MEANS = torch.tensor([-1.5, 1.0])
DEVIATIONS = torch.tensor([0.3, 0.5])
ROW_COUNT = 8000
CRITICAL_DISTANCE = 1.95 / math.sqrt(ROW_COUNT)
"""The critical value of the Kolmogorov-Smirnov statistic at the significance level 0.001."""
STEP_COUNTS_BY_METHOD = {"probability-flow": 24, "euler-maruyama": 300, "predictor-corrector": 150}


def compute_component_moments(alpha):
    return alpha * MEANS, ((alpha * DEVIATIONS) ** 2 + 1 - alpha**2).sqrt()


def compute_true_score(x, angle):
    means, deviations = compute_component_moments(angle.cos())
    z = (x[..., None] - means) / deviations
    first_responsibility = torch.sigmoid(-(WEIGHTS.log() - deviations.log() - z**2 / 2).diff())
    return (-z / deviations * torch.cat([first_responsibility, 1 - first_responsibility], -1)).sum(-1)


def compute_true_velocity(x, angle):
    return -(compute_true_score(x, angle) + x) * angle.tan()


def compute_ks_distance(x, alpha=1.0):
    means, deviations = (moment.numpy() for moment in compute_component_moments(alpha))
    return kstest(
        x.numpy().ravel(), lambda points: norm.cdf(points[:, None], means, deviations) @ WEIGHTS.numpy()
    ).statistic


def sample_mixture(noise):
    component = (noise.sample_uniform(1) > WEIGHTS[0]).long()
    return MEANS[component] + DEVIATIONS[component] * noise.sample_normal(1)


@pytest.mark.parametrize("end_time", [0.1, 0.3])
def test_transition_kernel_matches_forward_sde(end_time):
    noise = NoiseSource((1,), ROW_COUNT)
    step_count = 200
    x = sample_mixture(noise)
    for step in range(step_count):
        beta_dt = (0.1 + 19.9 * end_time * (step + 0.5) / step_count) * end_time / step_count
        x = x - beta_dt * x / 2 + math.sqrt(beta_dt) * noise.sample_normal(1)
    angle = SDE.compute_angle(torch.tensor(end_time))
    assert compute_ks_distance(x, angle.cos()) < CRITICAL_DISTANCE < compute_ks_distance(x)
    assert (
        compute_ks_distance(perturb_data(sample_mixture(noise), noise.sample_normal(1), angle)[0], angle.cos())
        < CRITICAL_DISTANCE
    )


def test_mean_velocity_gives_true_score():
    noise = NoiseSource((2,), 200_000)
    angle = torch.tensor(0.6)
    x, velocity = perturb_data(sample_mixture(noise), noise.sample_normal(1), angle)
    for center in (-1.5, -0.5, 0.5, 1.5):
        is_near = (x - center).abs() < 0.2
        assert (compute_score(x, velocity, angle) - compute_true_score(x, angle))[is_near].mean().abs() < 0.04


@pytest.mark.parametrize("method", STEP_COUNTS_BY_METHOD)
def test_solver_samples_mixture_from_true_score(method):
    noise = NoiseSource((3,), ROW_COUNT)
    config = SamplerConfig(method=method, steps=STEP_COUNTS_BY_METHOD[method])
    assert (
        compute_ks_distance(solve_reverse_process(compute_true_velocity, noise.sample_normal(1), SDE, config, noise))
        < CRITICAL_DISTANCE
    )


def test_corrector_reduces_initialization_error():
    def compute_final_distance(method):
        noise = NoiseSource((4,), ROW_COUNT)
        config = SamplerConfig(method=method, steps=40, signal_to_noise=0.4)
        return compute_ks_distance(
            solve_reverse_process(compute_true_velocity, 50 + noise.sample_normal(1), SDE, config, noise)
        )

    assert 2 * compute_final_distance("predictor-corrector") < compute_final_distance("euler-maruyama")


def test_ode_solver_has_second_order_accuracy():
    start = torch.linspace(-2, 2, 41)[:, None]
    coarse, fine, exact = (
        solve_probability_flow_ode(compute_true_velocity, start, SDE, steps) for steps in (20, 40, 400)
    )
    assert (coarse - exact).abs().mean() > 3 * (fine - exact).abs().mean()


@pytest.mark.parametrize("method", STEP_COUNTS_BY_METHOD)
def test_observed_cells_are_unchanged(method):
    noise = NoiseSource((5,), 50)
    start = noise.sample_normal(2)
    is_unobserved = torch.tensor([True, False])
    end = solve_reverse_process(
        compute_true_velocity, start, SDE, SamplerConfig(method=method, steps=20), noise, is_unobserved
    )
    assert ((end != start) == is_unobserved).all()


def test_saved_model_can_change_sampler(tmp_path):
    table = simulate_emergency_visits(300)[["age", "sex", "admitted"]]
    Synthesizer(autoencoder={"steps": 10}, score={"steps": 10}, quiet=True).fit(table).save(tmp_path / "model")
    age_samples = []
    for method in STEP_COUNTS_BY_METHOD:
        synthesizer = Synthesizer.load(tmp_path / "model", quiet=True, sampler={"method": method, "steps": 40})
        age_samples.append(synthesizer.sample(300, seed=0)["age"])
    assert len({tuple(ages) for ages in age_samples}) == 3
    assert all(ages.mean() == pytest.approx(table["age"].mean(), abs=5) for ages in age_samples)
