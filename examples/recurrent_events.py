"""Simulated admissions to hospital, on gap time, with a frailty that also predicts death."""

import numpy as np
import pandas as pd

import jaxjoint as jj

model = jj.JointModel(
    markers={"bnp": "bnp ~ year + (1 | id)"},
    events={
        "admission": jj.Event(
            "Surv(start, stop, admitted) ~ trt + value(bnp) + (1 | id)",
            recurrent=True,
            clock="reset",
            baseline="weibull",
        ),
        "death": jj.Event("Surv(start, stop, died) ~ value(bnp) + frailty(admission)", baseline="exponential"),
    },
    id="id",
    time="year",
)
truth = {
    ("bnp", "Intercept"): 0.0,
    ("bnp", "year"): 0.1,
    ("bnp", "sigma"): 0.4,
    ("admission", "Intercept"): -0.7,
    ("admission", "shape"): 0.8,
    ("admission", "trt"): -0.4,
    ("admission", "value(bnp)"): 0.5,
    ("death", "Intercept"): -2.5,
    ("death", "value(bnp)"): 0.7,
    ("death", "frailty(admission)"): 0.8,
    ("random", "sd(bnp:Intercept)"): 0.8,
    ("random", "sd(admission:Intercept)"): 0.6,
}
ids = np.arange(400)
planned_visits = pd.DataFrame({"id": np.repeat(ids, 5), "year": np.tile(np.arange(5.0), len(ids))})
planned_subjects = pd.DataFrame({"id": ids, "trt": ids % 2, "start": 0.0, "stop": 5.0})
visits, subjects = model.simulate(truth, planned_visits, planned_subjects, seed=1)
print(subjects.head(8))

fit = model.sample(visits, subjects, seed=1)
print(fit.summary().assign(truth=pd.Series(truth)).round(2).to_string())
