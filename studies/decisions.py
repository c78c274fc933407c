"""Treatment effects, trial forecasts, recalibration and scheduled visits, against known truths. Prints tables."""

import sys
from typing import Any

import numpy as np
import pandas as pd
import runner
import trials
from scipy import integrate, special

import jaxjoint as jj

TRUTH = {
    ("y", "time"): 0.1,
    ("y", "sigma"): 0.4,
    ("death", "value(y)"): 1.0,
    ("random", "sd(y:Intercept)"): 1.0,
    ("random", "sd(y:time)"): 0.15,
}
LOG_BASELINE = np.log(0.1 * 1.2) + 0.2 * np.log(trials.TIMES)
MEDIATION_SCENARIOS = {"partial": (-0.2, -0.4), "none": (-0.5, 0.0), "full": (0.0, -0.6)}
"""The treatment's coefficients in the hazard and in the marker."""
EFFECT_TIME = 5.0
SUBJECT_COUNT = 400
CUT, FORECAST_DATE, ADDITIONAL_EVENT_COUNT = 5.0, 7.0, 60
MAX_RISK = 0.05


def build_model(has_marker: bool = True, baseline: str = "pspline") -> jj.JointModel:
    markers = {"y": "y ~ time + trt + (time | id)"} if has_marker else {}
    event = jj.Event("Surv(stop, status == 'death') ~ trt" + " + value(y)" * has_marker, baseline=baseline)
    return jj.JointModel(markers, {"death": event}, id="id", time="time")


def simulate_trial(
    seed: Any, scenario: str = "partial", log_ratio: Any = 0.0, **options: Any
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Simulate a trial whose log baseline hazard is raised by `log_ratio`."""
    params = TRUTH | dict(zip([("death", "trt"), ("y", "trt")], MEDIATION_SCENARIOS[scenario], strict=True))
    return trials.simulate_trial(
        params, {"death": LOG_BASELINE + log_ratio}, SUBJECT_COUNT, np.random.default_rng(seed), **options
    )


def compute_true_quantities(log_hazard_ratio: float) -> np.ndarray:
    """Return survival, its restricted mean and the median, by Gauss-Hermite quadrature over the random effects."""
    nodes, weights = special.roots_hermitenorm(40)
    intercept = TRUTH["random", "sd(y:Intercept)"] * nodes[:, None, None]
    slope = TRUTH["y", "time"] + TRUTH["random", "sd(y:time)"] * nodes[:, None]
    hazard = np.exp(LOG_BASELINE + log_hazard_ratio + TRUTH["death", "value(y)"] * (intercept + slope * trials.TIMES))
    step = trials.TIMES[1] - trials.TIMES[0]
    times = np.r_[0, trials.TIMES + step / 2]
    survival = np.r_[1, weights @ (weights @ np.exp(-step * np.cumsum(hazard, axis=-1))) / weights.sum() ** 2]
    restricted_mean = integrate.cumulative_trapezoid(survival, times, initial=0)
    return np.array(
        [
            *(np.interp(EFFECT_TIME, times, curve) for curve in (survival, restricted_mean)),
            np.interp(-0.5, -survival, times),
        ]
    )


def run_effect_replicate(scenario: str, seed: int) -> dict[str, Any]:
    """Return the estimates, intervals and true values of the total, direct and indirect effects."""
    direct, marker_shift = MEDIATION_SCENARIOS[scenario]
    indirect = marker_shift * TRUTH["death", "value(y)"]
    reference, crossed, treated = map(compute_true_quantities, (0, direct, direct + indirect))
    table = (
        build_model().optimize(*simulate_trial([seed, 0], scenario)).estimate_treatment_effect("trt", times=EFFECT_TIME)
    )
    table = table.query("quantity != 'risk' and effect != 'proportion_mediated'")
    table = table.assign(scenario=scenario, truth=np.r_[treated - reference, crossed - reference, treated - crossed])
    return {"rows": table[["scenario", "effect", "quantity", "truth", "estimate", "lower", "upper"]].to_dict("records")}


def run_forecast_replicate(seed: int) -> dict[str, Any]:
    """Forecast a trial whose subjects enter evenly up to the cut, with the marker and without it."""
    visits, subjects = simulate_trial([seed, 1], is_censored=False)
    rng = np.random.default_rng([seed, 2])
    subjects["entered"] = rng.uniform(0, CUT, len(subjects))
    dropout_time = rng.exponential(1 / 0.03, len(subjects))
    subjects["status"] = subjects["status"].where(subjects["stop"] < dropout_time, "censored")
    subjects["stop"] = np.minimum(subjects["stop"], dropout_time)
    event_dates = np.sort(subjects.eval("entered + stop")[subjects["status"] == "death"])
    target = int(np.sum(event_dates <= CUT)) + ADDITIONAL_EVENT_COUNT

    limit = CUT - subjects["entered"]
    interim = subjects.assign(
        status=subjects["status"].where(subjects["stop"] <= limit, "censored"), stop=np.minimum(subjects["stop"], limit)
    )
    visits = visits[visits["time"] <= visits["id"].map(interim.set_index("id")["stop"])]
    rows = []
    for has_marker in (True, False):
        tables = visits if has_marker else None, interim
        fit = build_model(has_marker, "weibull").optimize(*tables)
        options = {"dates": FORECAST_DATE, "target_events": target, "ongoing": False, "level": 0.9, "replicates": 512}
        forecast = fit.forecast_trial(*tables, entry="entered", cut=CUT, seed=seed, **options)
        for quantity, table, truth in [
            ("count", forecast.events, np.sum(event_dates <= FORECAST_DATE)),
            ("date", forecast.milestones, event_dates[target - 1]),
        ]:
            statistics = table[["estimate", "lower", "upper"]].iloc[0].to_dict()
            rows.append(
                {
                    "model": "joint" if has_marker else "no marker",
                    "quantity": quantity,
                    "truth": float(truth),
                    **statistics,
                }
            )
    return {"rows": rows}


def run_clinic_replicate(seed: int) -> dict[str, Any]:
    """Recalibrate to a cohort with another baseline and score a second such cohort; then schedule visits."""
    fit = build_model().optimize(*simulate_trial([seed, 3]))
    log_ratio = np.log(2) - 0.1 * trials.TIMES
    recalibrated = fit.recalibrate(*simulate_trial([seed, 4], log_ratio=log_ratio), out_of_range="allow")
    fits = {"original": fit, "recalibrated": recalibrated}
    scores = jj.evaluate(
        fits, *simulate_trial([seed, 5], log_ratio=log_ratio), landmark=1, horizon=2, out_of_range="allow"
    )
    ratios = scores.query("metric == 'observed_expected'").set_index("model")["estimate"][list(fits)]

    visits, subjects = simulate_trial([seed, 6], is_censored=False)
    schedule = fit.schedule_visit(visits, subjects, landmark=2, max_risk=MAX_RISK, out_of_range="allow").query(
        "note == ''"
    )
    outcomes = subjects.set_index("id").loc[schedule["id"]]
    has_event = (outcomes["status"] == "death").to_numpy() & (outcomes["stop"].to_numpy() <= schedule["time"])
    return {**ratios.to_dict(), "risk before the visit": has_event.mean()}


def summarize_intervals(results: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Return the bias, the SD of the errors, the coverage and the mean width, by `keys`."""
    rows = pd.DataFrame(results["rows"].sum())
    rows = rows.assign(error=rows["estimate"] - rows["truth"], width=rows["upper"] - rows["lower"])
    rows["covers"] = rows["truth"].between(rows["lower"], rows["upper"])
    statistics = {"truth": ("truth", "mean"), "bias": ("error", "mean"), "sd": ("error", "std")}
    return rows.groupby(keys, sort=False).agg(**statistics, coverage=("covers", "mean"), width=("width", "mean"))


def main() -> None:
    parser = runner.build_parser(__doc__, replicates=200)
    parser.add_argument(
        "--parts", nargs="+", choices=["effects", "forecasts", "clinic"], default=["effects", "forecasts", "clinic"]
    )
    args = parser.parse_args()
    seeds = [(seed,) for seed in range(args.replicates)]
    has_passed = True
    if "effects" in args.parts:
        jobs = [(scenario, *seed) for seed in seeds for scenario in MEDIATION_SCENARIOS]
        table = summarize_intervals(
            runner.run_jobs("effects", run_effect_replicate, jobs, resume=args.resume),
            ["scenario", "effect", "quantity"],
        )
        print(table.round(3).to_string(), flush=True)
        has_passed &= table["coverage"].min() > 0.95 - 3.5 * np.sqrt(0.95 * 0.05 / args.replicates)
    if "forecasts" in args.parts:
        table = summarize_intervals(
            runner.run_jobs("forecasts", run_forecast_replicate, seeds, resume=args.resume), ["model", "quantity"]
        )
        print(table.round(3).to_string(), flush=True)
        joint = table.loc["joint"]
        has_passed &= (
            joint["coverage"].between(0.85, 0.95).all() and (joint["width"] < table.loc["no marker", "width"]).all()
        )
    if "clinic" in args.parts:
        results = runner.run_jobs(
            "clinic", run_clinic_replicate, seeds[: max(args.replicates // 5, 2)], resume=args.resume
        )
        table = results[["original", "recalibrated", "risk before the visit"]].agg(["mean", "sem"])
        print(table.round(4).to_string())
        errors = table.loc["mean"].iloc[1:] - [1, MAX_RISK]
        has_passed &= (errors.abs() < 3 * table.loc["sem"].iloc[1:]).all()
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
