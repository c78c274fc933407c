"""Example data. `NOTICE.md`, in this directory, gives the source and licence of the PBC trial."""

from importlib import resources

import numpy as np
import pandas as pd

DAYS_PER_YEAR = 365.25


def pbc() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Load the Mayo Clinic trial of D-penicillamine in primary biliary cholangitis (PBC).

    These are the 312 randomised subjects of `pbcseq` in R's survival package, with 1,945 visits.

    The result is `(visits, subjects)`. Both tables are sorted by id, and `visits` by time within each id. Both have:

    - `id`: the case number.
    - `trt`: 1 for D-penicillamine, 0 for placebo.
    - `age`: years, at enrolment.
    - `sex`: "f" or "m".

    `subjects` has one row per subject, and also:

    - `years`: follow-up, in years of 365.25 days from enrolment.
    - `status`: "alive" (censored), "transplant" or "dead", at the end of follow-up.

    `visits` has one row per visit, and also:

    - `year`: the time of the visit, on the same scale.
    - `bili`: serum bilirubin, mg/dl.
    - `albumin`: serum albumin, g/dl.
    - `hepato`: 1 for an enlarged liver, else 0 (61 missing).
    - `ascites`: 1 if present, else 0 (60 missing).
    - `spiders`: 1 for malformed blood vessels in the skin, else 0 (58 missing).
    - `edema`: 0 for none, 0.5 if untreated or treated successfully, 1 if present despite diuretics.
    - `chol`: serum cholesterol, mg/dl (821 missing).
    - `alk_phos`: alkaline phosphatase, U/l (60 missing).
    - `ast`: aspartate aminotransferase, U/ml.
    - `platelet`: the platelet count (73 missing).
    - `protime`: standardised blood clotting time.
    - `stage`: histologic stage, 1 to 4.

    Missing values may be informative: unplanned visits, often prompted by worsening health,
    did not always include every test.

    Example:
        >>> visits, subjects = pbc()
        >>> len(visits), len(subjects)
        (1945, 312)
    """
    with (resources.files(__name__) / "pbcseq.csv").open("rb") as file:
        table = pd.read_csv(file).rename(columns={"alk.phos": "alk_phos"})
    table["year"] = table["day"] / DAYS_PER_YEAR
    table["years"] = table["futime"] / DAYS_PER_YEAR
    table["status"] = table["status"].map({0: "alive", 1: "transplant", 2: "dead"})
    covariates = ["trt", "age", "sex"]
    markers = ["bili", "albumin", "hepato", "ascites", "spiders", "edema"]
    markers += ["chol", "alk_phos", "ast", "platelet", "protime", "stage"]
    visits = table[["id", "year", *covariates, *markers]].copy()
    subjects = table[["id", "years", "status", *covariates]].drop_duplicates(ignore_index=True)
    return visits, subjects


def simulate_oncology_trial(subject_count: int = 360, *, seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Simulate a two-arm oncology trial at an interim cut on 2025-01-01. No row is of a real patient.

    Patients enter evenly over the two years before the cut, and have a scan every 8 weeks. Log tumour size is linear in
    time, with a random intercept and slope. The drug lowers that slope by 0.45 a year, and has a direct hazard ratio of
    0.85. The hazard of death is 0.45 a year for a tumour of 60 mm at the age of 63, is proportional to the size, and
    rises by 2% for each year of age. Patients drop out at a rate of 0.05 a year.

    The result is `(visits, subjects)`. `visits` has the `id`, the `date` of a scan, and `sld`, the sum of the lesions'
    diameters in mm. `subjects` has the `id`, the `arm` ("control" or "drug"), the `age`, the dates `randomised` and
    `last_contact`, and the `status` then: "ongoing", "dropout" or "dead".
    """
    rng = np.random.default_rng(seed)
    ids = np.arange(1, subject_count + 1)
    is_treated = ids % 2 == 0
    age = rng.normal(63, 9, subject_count).round()
    days_to_cut = np.sort(rng.integers(1, 731, subject_count))[::-1]
    intercept = rng.normal(0, 0.5, subject_count)
    slope = rng.normal(0.2 - 0.45 * is_treated, 0.5)
    initial_hazard = 0.45 * np.exp(intercept + 0.02 * (age - 63)) * np.where(is_treated, 0.85, 1)
    with np.errstate(divide="ignore"):  # A shrinking tumour has a bounded cumulative hazard.
        years_to_death = np.log(np.maximum(1 + slope * rng.exponential(1 / initial_hazard), 0)) / slope
    latent_days = np.ceil(
        [years_to_death * DAYS_PER_YEAR, rng.exponential(DAYS_PER_YEAR / 0.05, subject_count), days_to_cut]
    )
    follow_up_days = latent_days.min(axis=0).astype(int)
    randomised = np.datetime64("2025-01-01", "s") - days_to_cut * np.timedelta64(1, "D")
    subjects = {
        "id": ids,
        "arm": np.where(is_treated, "drug", "control"),
        "age": age,
        "randomised": randomised,
        "last_contact": randomised + follow_up_days * np.timedelta64(1, "D"),
        "status": np.array(["dead", "dropout", "ongoing"])[latent_days.argmin(axis=0)],
    }
    scan_days = np.arange(0, 731, 56)
    subject_index, scan_index = np.nonzero(scan_days < follow_up_days[:, None])
    days = scan_days[scan_index]
    log_size = rng.normal(np.log(60) + intercept[subject_index] + slope[subject_index] * days / DAYS_PER_YEAR, 0.15)
    visits = {
        "id": ids[subject_index],
        "date": randomised[subject_index] + days * np.timedelta64(1, "D"),
        "sld": np.exp(log_size).round(1),
    }
    return pd.DataFrame(visits), pd.DataFrame(subjects)
