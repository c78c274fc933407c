"""A simulator of trials with linear trajectories, in NumPy. It shares no code with the package."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from scipy import special

END_TIME = 10.0
_EDGES = np.linspace(0, END_TIME, 2_001)
TIMES = (_EDGES[1:] + _EDGES[:-1]) / 2
"""The midpoints of the intervals on which a hazard is piecewise constant."""

Params = Mapping[tuple[str, str], float]


def _draw_random_effects(params: Params, subject_count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    names = [term[3:-1] for _, term in params if term.startswith("sd(")]
    upper_correlations = np.array([[params.get(("random", f"cor({a}, {b})"), 0) for b in names] for a in names])
    z = np.linalg.cholesky(upper_correlations + upper_correlations.T + np.eye(len(names))) @ rng.standard_normal(
        (len(names), subject_count)
    )
    return {name: params["random", f"sd({name})"] * row[:, None] for name, row in zip(names, z, strict=True)}


def simulate_trial(
    params: Params,
    log_baselines: Mapping[str, np.ndarray],
    subject_count: int,
    rng: np.random.Generator,
    *,
    visit_interval: float = 1.0,
    has_delayed_entry: bool = False,
    is_recurrent: bool = False,
    is_censored: bool = True,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Draw markers y and w, and events whose log baselines are given at `TIMES`. A term that is absent is 0.

    The marker y is normal, and w, if there is one, is binary. The column `status` holds each event's name. Unless
    `is_censored`, every subject is followed until `END_TIME`.
    """
    b = _draw_random_effects(params, subject_count, rng)
    trt = np.arange(subject_count)[:, None] % 2
    start = rng.uniform(0, 4, subject_count) * (np.arange(subject_count) > 0) * has_delayed_entry
    stop = np.minimum(start + rng.uniform(2, 16, subject_count) + END_TIME * (not is_censored), END_TIME)

    def compute_predictor(
        name: str, time: np.ndarray, inverse_link: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> np.ndarray:
        columns = {"Intercept": np.ones_like(time), "time": time, "trt": trt}
        return inverse_link(sum((params.get((name, k), 0) + b.get(f"{name}:{k}", 0)) * x for k, x in columns.items()))

    associations = {f"value({name})": compute_predictor(name, TIMES) for name in "yw"}
    associations["variability(y)"] = compute_predictor("y.sigma", TIMES, np.exp)
    events = []
    for name, log_baseline in log_baselines.items():
        log_relative_hazard = compute_predictor(name, TIMES) + sum(
            params.get((name, k), 0) * x for k, x in associations.items()
        )
        cumulative_hazards = np.pad(
            np.cumsum(np.exp(log_baseline + log_relative_hazard), axis=1) * _EDGES[1], [(0, 0), (1, 0)]
        )
        for subject, cumulative_hazard in enumerate(cumulative_hazards):
            threshold, final_cumulative_hazard = np.interp([start[subject], stop[subject]], _EDGES, cumulative_hazard)
            while (threshold := threshold + rng.exponential()) < final_cumulative_hazard:
                events.append((subject, np.interp(threshold, cumulative_hazard, _EDGES), name))
                if not is_recurrent:
                    break

    rows = pd.DataFrame([*events, *zip(range(subject_count), stop, ["censored"] * subject_count, strict=True)])
    rows = rows.set_axis(["id", "stop", "status"], axis=1).sort_values(["id", "stop"])
    rows = rows if is_recurrent else rows.drop_duplicates("id")
    rows["start"] = rows.groupby("id")["stop"].shift().fillna(rows["id"].map(pd.Series(start)))
    rows["trt"] = rows["id"] % 2

    visit_index = np.arange(np.ceil(END_TIME / visit_interval))
    time = start[:, None] + visit_interval * (
        visit_index + rng.uniform(-0.3, 0.3, (subject_count, len(visit_index))) * (visit_index > 0)
    )
    sigma = params.get(("y", "sigma")) or compute_predictor("y.sigma", time, np.exp)
    y = rng.normal(compute_predictor("y", time), sigma)
    w = rng.binomial(1, compute_predictor("w", time, special.expit))
    is_observed = time <= rows.groupby("id")["stop"].max().to_numpy()[:, None]
    return pd.DataFrame(
        {"id": np.nonzero(is_observed)[0], "time": time[is_observed], "y": y[is_observed], "w": w[is_observed]}
    ), rows
