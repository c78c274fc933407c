"""The command line matches the Python API, reports invalid input without a traceback, and sets its exit code."""

import io
import os
import signal
import subprocess
import sys
import time
import tomllib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scenarios import SCENARIOS
from support.cohorts import DEATH_FORMULA, LINEAR_MARKER, make_model, simulate_trial
from typer.testing import CliRunner

import jaxjoint as jj
from jaxjoint.cli import app
from jaxjoint.cli.inputs import read_model
from jaxjoint.spec.serialization import parse_model_arguments, serialize_model

pytestmark = pytest.mark.unoptimized

MODEL_TOML = (
    f'id = "id"\ntime = "t"\n[markers]\ny = "{LINEAR_MARKER}"\n'
    f'[events.death]\nformula = "{DEATH_FORMULA}"\nbaseline = "weibull"\n'
)
TABLE_OPTIONS = "--visits visits.csv --subjects subjects.csv"
FIT_COMMAND = f"fit model.toml {TABLE_OPTIONS} --out fit.nc"


@pytest.fixture(scope="module")
def cohort():
    return simulate_trial(100)[:2]


@pytest.fixture(scope="module")
def reference_fit(cohort):
    return make_model(baseline="weibull").optimize(*cohort)


def write_inputs(visits, subjects, toml=MODEL_TOML, **options):
    visits.to_csv("visits.csv", index=False, **options)
    subjects.to_csv("subjects.csv", index=False, **options)
    with open("model.toml", "w") as file:
        file.write(toml)


@pytest.fixture(autouse=True)
def working_directory(cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXJOINT_CACHE", str(tmp_path / "cache"))
    write_inputs(*cohort)
    return tmp_path


def run_command(command_line, *extra_arguments, exit_code=0):
    result = CliRunner().invoke(app, ["--no-cache", *command_line.split(), *extra_arguments], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def assert_rejected(command_line, *expected_fragments):
    result = run_command(command_line, exit_code=2)
    assert not result.stdout
    assert [fragment for fragment in expected_fragments if fragment not in result.stderr] == [], result.stderr


def read_command_output(command_line):
    return pd.read_csv(io.StringIO(run_command(command_line).stdout), dtype={"note": str})


def assert_same_fit(reference_fit, command_line=f"{FIT_COMMAND} --map"):
    run_command(command_line)
    np.testing.assert_allclose(jj.load("fit.nc").summary(), reference_fit.summary(), rtol=1e-6)


def test_help_does_not_import_jax():
    script = """import sys, jaxjoint.cli
jaxjoint.cli.app(["--help"], standalone_mode=False)
print(sorted({"jax", "pandas", "numpy"} & set(sys.modules)))"""
    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert stdout.endswith("[]\n")
    assert all(name in stdout for name in ("demo", "check", "fit", "summary", "predict", "evaluate", "report"))
    assert run_command("--version").stdout == f"jaxjoint {jj.__version__}\n"


@pytest.mark.integration
def test_subcommands_match_python_api(cohort, reference_fit, working_directory):
    assert "All checks passed" in run_command(f"check model.toml {TABLE_OPTIONS}").stdout
    assert run_command(f"{FIT_COMMAND} --map").stdout == run_command("summary fit.nc").stdout == f"{reference_fit}\n"
    run_command("summary fit.nc --out summary.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("summary.parquet"), reference_fit.summary().reset_index())
    window = {"landmark": 2, "horizon": [1, 3]}
    options = f"fit.nc {TABLE_OPTIONS} --landmark 2 --horizon 1 --horizon 3"
    for command_line, expected in {
        "summary fit.nc --per age=10": reference_fit.hazard_ratios(per={"age": 10}).reset_index(),
        f"predict {options}": reference_fit.predict_risk(*cohort, **window),
        f"predict {options} --markers --quantity slope": reference_fit.predict_marker(
            *cohort, **window, quantity="slope"
        ),
        f"evaluate {options}": jj.evaluate(reference_fit, *cohort, **window),
    }.items():
        pd.testing.assert_frame_equal(
            *(table.select_dtypes("number").dropna(axis=1) for table in (read_command_output(command_line), expected))
        )
    run_command("report fit.nc --out fit.html --title Trial")
    assert reference_fit.data_summary.hash in (working_directory / "fit.html").read_text()


@pytest.mark.integration
def test_unconverged_fit_is_saved_with_exit_code_3(cohort, working_directory):
    result = run_command(f"{FIT_COMMAND} --seed 4 --draws 20 --checkpoint run --include-data", exit_code=3)
    assert "Sampling" in result.stderr
    assert "Sampling" not in result.stdout
    assert "NOT CONVERGED" in run_command("summary fit.nc", exit_code=3).stderr
    with pytest.warns(jj.ConvergenceWarning):
        expected = make_model(baseline="weibull").sample(*cohort, seed=4, draws=20, progress=False, checkpoint="run")
    pd.testing.assert_frame_equal(jj.load("fit.nc").random_effects(), expected.random_effects())


def test_fit_is_invariant_to_file_format(cohort, reference_fit, working_directory):
    visits, subjects = (table.sample(frac=1, random_state=0) for table in cohort)
    write_inputs(
        visits.assign(id=visits["id"].map("{:04d}".format)),
        subjects.assign(id=subjects["id"] * 1.0),
        "\ufeff" + MODEL_TOML.replace("\n", "\r\n"),
        sep=";",
        decimal=",",
        encoding="utf-8-sig",
    )
    subjects.assign(id=subjects["id"] * 1.0).to_csv("subjects.csv", index=False)
    assert_same_fit(reference_fit)
    with pd.ExcelWriter("book.xlsx") as workbook:
        visits.to_excel(workbook, sheet_name="labs", startrow=2, index=False)
        subjects.to_excel(workbook, sheet_name="ends", index=False)
    assert_same_fit(
        reference_fit, "fit model.toml --visits book.xlsx#labs --subjects book.xlsx#ends --out fit.nc --map"
    )
    visits.merge(subjects[[name for name in subjects if name == "id" or name not in visits]]).to_parquet("all.parquet")
    assert_same_fit(reference_fit, "fit model.toml --visits all.parquet --out fit.nc --map")


def test_adam_files_with_dates_match_numeric_times(cohort):
    visits, subjects = (
        cohort[0].assign(t=np.floor(cohort[0]["t"] * 365)),
        cohort[1].assign(stop=np.ceil(cohort[1]["stop"] * 365)),
    )
    expected = make_model(baseline="weibull").optimize(visits, subjects)
    start = pd.Timestamp("2020-01-01") + pd.to_timedelta(subjects.set_index("id").index.to_series(), "D")

    def format_dates(table, column):
        return (table["id"].map(start) + pd.to_timedelta(table[column], "D")).dt.strftime("%d%b%Y").str.upper()

    lab_table = visits.assign(t=format_dates(visits, "t"), PARAMCD="y").rename(columns={"y": "AVAL"})
    outcome_table = subjects.assign(
        stop=format_dates(subjects, "stop"), STARTDT=subjects["id"].map(start), PARAMCD="OS", AVAL=subjects["stop"]
    )
    outcome_table["CNSR"] = np.where(outcome_table.pop("dead"), 0, 1 + outcome_table["id"] % 2)
    lab_table, outcome_table = (
        pd.concat([lab_table, lab_table.assign(PARAMCD="ALB", AVAL=40)]),
        pd.concat([outcome_table, outcome_table.assign(PARAMCD="PFS")]),
    )
    toml = MODEL_TOML.replace("dead)", "CNSR == 0)")
    write_inputs(lab_table, outcome_table, toml)
    assert_rejected(FIT_COMMAND, "more than one row")
    assert_rejected(f"{FIT_COMMAND} --keep PARAMCD=y,ALB,OS", "holds dates", "--since")
    assert_rejected(f"{FIT_COMMAND} --keep PARAMCD=y,os", "No row has PARAMCD = 'os'", "Did you mean 'OS'")
    assert_same_fit(expected, f"{FIT_COMMAND} --map --keep PARAMCD=y,ALB,OS --since STARTDT --unit days")
    command_line = f"predict fit.nc {TABLE_OPTIONS} --keep PARAMCD=y --keep PARAMCD=OS --since STARTDT"
    command_line += " --landmark 700 --horizon 900"
    risks = expected.predict_risk(visits, subjects, landmark=700, horizon=900)["estimate"]
    np.testing.assert_allclose(read_command_output(command_line)["estimate"], risks, rtol=1e-4)
    assert_rejected(f"{command_line} --unit years", "counts time in days")
    write_inputs(lab_table.assign(DTYPE=np.where(lab_table["id"] == 3, "LOCF", "")), outcome_table, toml)
    assert_rejected(command_line, "DTYPE is 'LOCF' were derived")
    assert len(read_command_output(f"{command_line} --keep DTYPE=")) == len(risks)
    write_inputs(lab_table.assign(PARAMCD=lab_table["PARAMCD"].mask(lab_table["id"] == 3, "Y")), outcome_table, toml)
    assert_rejected(f"{command_line} --keep PARAMCD=Y", "only in case")
    write_inputs(lab_table, outcome_table, toml.replace("y ~", "AVAL ~"))
    assert_rejected(f"{FIT_COMMAND} --keep PARAMCD=y,ALB,OS --since STARTDT", "AVAL would mix", "'y', 'ALB'")


def set_cell(table, column, value):
    return table.assign(
        **{column: table[column].astype(object).mask(~table["id"].duplicated() & (table["id"] == 3), value)}
    )


def make_toml_editor(old, new):
    return lambda v, s: (v, s, MODEL_TOML.replace(old, new))


INVALID_INPUTS = {
    "an id in visits only": (lambda v, s: (v, s[s["id"] != 3]), "(id 3) that subjects lacks"),
    "an id twice": (lambda v, s: (v, pd.concat([s, s[3:4]])), "more than one row for 1 subject (id 3)"),
    "merged rows that vary": (
        lambda v, s: (set_cell(v.assign(dead=0), "dead", 1), s.drop(columns="dead")),
        "'dead' varies",
    ),
    "a missing covariate": (lambda v, s: (v, set_cell(s, "age", ".")), "'age' is missing for 1 subject (id 3)"),
    "a missing status": (lambda v, s: (v, set_cell(s, "dead", "NA")), "'dead' is missing"),
    "a missing time": (lambda v, s: (set_cell(v, "t", ""), s), "'t' is missing"),
    "an infinity": (lambda v, s: (set_cell(v, "y", "Inf"), s), "y is infinite or undefined for 1 visit (id 3)"),
    "log of 0": (make_toml_editor("y ~", "log(y * 0) ~"), "infinite or undefined"),
    "a label that no row has": (
        lambda v, s: (
            v,
            s.assign(dead=s["dead"].map({0: "alive", 1: "dead"})),
            MODEL_TOML.replace("dead)", "dead == 'Dead')"),
        ),
        "are 'alive', 'dead'",
    ),
    "nearly numeric": (lambda v, s: (set_cell(v, "y", "<0.01"), s), "'<0.01'"),
    "a nearly numeric covariate": (lambda v, s: (v, set_cell(s, "age", "ND")), "'ND'"),
    "constant": (lambda v, s: (v, s.assign(age=1)), "'age' is constant"),
    "collinear": (lambda v, s: (v, s.assign(age=2 * s["trt"])), "collinear with 'trt'"),
    "a copy of time": (lambda v, s: (v.assign(trt=v["t"] ** 2), s), "I(t^2)"),
    "a varying hazard covariate": (
        lambda v, s: (v.assign(age=v["y"]), s.drop(columns="age")),
        "Surv(start, stop, event)",
    ),
    "status 1 and 2": (lambda v, s: (v, s.assign(dead=s["dead"] + 1)), "dead == 2"),
    "CNSR": (lambda v, s: (v, s.rename(columns={"dead": "CNSR"}), MODEL_TOML.replace("dead)", "CNSR)")), "CNSR == 0"),
    "a late visit": (lambda v, s: (set_cell(v, "t", 11), s), "late_visits"),
    "no follow-up": (lambda v, s: (v, set_cell(set_cell(s, "stop", 0), "dead", 1)), "event is at time 0"),
    "stop before start": (
        lambda v, s: (v, s.assign(go=s["stop"]), MODEL_TOML.replace("(stop", "(go, stop")),
        "not after go",
    ),
    "overlap": (
        lambda v, s: (v, pd.concat([s.assign(go=0), s.assign(go=1e-3)]), MODEL_TOML.replace("(stop", "(go, stop")),
        "overlap",
    ),
    "two units": (lambda v, s: (v.assign(t=v["t"] * 365), s), "different time units"),
    "dates": (lambda v, s: (v.assign(t="2020-01-31"), s), "'t' holds dates"),
    "an unknown marker": (make_toml_editor("value(y)", "value(yy)"), "Did you mean 'y'"),
    "an unknown function": (make_toml_editor("value(y)", "valeu(y)"), "Did you mean 'value'"),
    "an unknown argument": (make_toml_editor("value(y)", "value(y, lags=1)"), "Did you mean 'lag'"),
    "an unknown column": (make_toml_editor("age", "Age"), "Did you mean 'age'"),
    "an unknown key": (
        make_toml_editor("baseline", "basline"),
        "Unknown key 'basline' in events.death. Did you mean 'baseline'",
    ),
    "an option under a table": (
        make_toml_editor('"weibull"', '"weibull"\nmissing = "drop"'),
        "belongs above the first [table]",
    ),
    "an option among the markers": (
        make_toml_editor("[markers]", '[markers]\nmissing = "drop"'),
        "'missing' is under [markers]",
    ),
    "a missing key": (make_toml_editor('time = "t"', ""), "'time' is missing"),
    "curly quotes": (make_toml_editor('"t"', "\u201ct\u201d"), "straight double quotes"),
    "a truth value as text": (make_toml_editor('"t"', '"t"\ncheck_times = "false"'), "check_times"),
    "a bad prior": (make_toml_editor('"t"', '"t"\npriors.death.age = "Normal(0)"'), "arguments (mean, sd)"),
    "a long formula": (make_toml_editor("age", "age + " * 4000 + "age"), "the limit is 20,000"),
    "deep brackets": (make_toml_editor("age", "I(" * 40 + "age" + ")" * 40), "30 deep"),
    "many columns": (make_toml_editor("age", "ns(age, 40):ns(I(age + trt), 40)"), "1,000 columns"),
    "many effects": (make_toml_editor("(t | id)", "(poly(t, 10):ns(age, 7) | id)"), "the limit is 60"),
}


@pytest.mark.parametrize(("corrupt_inputs", "expected_message"), INVALID_INPUTS.values(), ids=INVALID_INPUTS)
def test_invalid_input_is_rejected_with_specific_message(cohort, working_directory, corrupt_inputs, expected_message):
    write_inputs(*corrupt_inputs(*cohort))
    assert_rejected(FIT_COMMAND, expected_message)
    assert_rejected(f"check model.toml {TABLE_OPTIONS}", expected_message)
    assert not (working_directory / "fit.nc").exists()


def make_marker_editor(marker_toml, extra_toml=""):
    return lambda v, s: (
        v.assign(limit=v["id"] % 2 * 0.5),
        s,
        MODEL_TOML.replace(f'[markers]\ny = "{LINEAR_MARKER}"', f"[markers.y]\n{marker_toml}") + extra_toml,
    )


VALID_INPUTS = {
    "no visits, and NA responses": (lambda v, s: (set_cell(v[v["id"] != 4], "y", "NA"), s), "1 subject with none"),
    "dropping": (
        lambda v, s: (v, set_cell(s, "age", ""), f'missing = "drop"\n{MODEL_TOML}'),
        "Dropped 1 subject (id 3)",
    ),
    "late visits": (
        lambda v, s: (set_cell(v, "t", 11), s, f'late_visits = "keep"\n{MODEL_TOML}'),
        "Kept 1 visit (id 3)",
    ),
    "early and tied visits": (lambda v, s: (pd.concat([set_cell(v, "t", -1), v[:1].assign(y=0)]), s), "100 subjects"),
    "other units": (lambda v, s: (v.assign(t=v["t"] * 3e7, y=v["y"] * 1e-6), s.assign(stop=s["stop"] * 3e7)), "passed"),
    "a column in both tables": (lambda v, s: (v.assign(age=v["y"]), s.assign(t=1)), "passed"),
    "a changing covariate": (lambda v, s: (v.assign(trt=v["y"].round(1) * 10 % 2), s), "carried forward"),
    "a stratum with no events": (
        lambda v, s: (v, s.assign(k=(s["id"] < 20) & (s["dead"] == 0)), MODEL_TOML.replace("age", "strata(k)")),
        "has no events in the stratum",
    ),
    "detection limits": (make_marker_editor(f'formula = "{LINEAR_MARKER}"\nlower = "limit"'), "lower='limit'"),
    "a spare model": (make_marker_editor('formula = "y ~ 0 + trt + (0 + t | id)"'), "death depends on y:t"),
    "rare late events": (
        lambda v, s: (
            v,
            s.assign(stop=10 - (s["id"] < 2) / 9, dead=s["id"] < 2),
            f'late_visits = "drop"\n{MODEL_TOML}',
        ),
        "2 death events",
    ),
}
FAST_CASES = list(VALID_INPUTS)[:6]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in FAST_CASES else pytest.mark.slow) for n in VALID_INPUTS]
)
def test_check_accepts_and_reports_edge_case_input(cohort, name):
    write_inputs(*VALID_INPUTS[name][0](*cohort))
    assert VALID_INPUTS[name][1] in run_command(f"check model.toml {TABLE_OPTIONS}").output


def test_predict_and_evaluate_handle_new_subjects_and_extreme_times(cohort, reference_fit):
    reference_fit.save("fit.nc")
    command_line = f"predict fit.nc {TABLE_OPTIONS} --landmark 2 --times 4 --times 30"
    batch = read_command_output(command_line)
    visits, subjects = cohort
    assert batch["extrapolated"].tolist() == [False, True] * 100
    single_subject = visits[(visits["id"] == 7) & (visits["t"] <= 2)], subjects[7:8].drop(columns=["stop", "dead"])
    write_inputs(*single_subject)
    pd.testing.assert_frame_equal(read_command_output(command_line), batch[14:16].reset_index(drop=True), rtol=1e-9)
    write_inputs(single_subject[0][:0], single_subject[1].assign(id="0042"))
    assert run_command(command_line).stdout == run_command(command_line.replace("--visits visits.csv", "")).stdout
    assert run_command(command_line).stdout.splitlines()[1].startswith("0042,")
    write_inputs(*cohort)
    scores = read_command_output(f"evaluate fit.nc {TABLE_OPTIONS} --landmark 2 --horizon 1e-9 --horizon 3").set_index(
        "horizon"
    )
    assert set(scores["note"][1e-9]) == {"no events in the window"}
    assert scores["estimate"][3].notna().all()


def test_predict_competing_risks_sum_to_one_and_unseen_level_is_rejected(cohort):
    subjects = cohort[1].assign(arm=np.where(cohort[1]["trt"], "a", "b"), cause=cohort[1]["id"] % 3)
    events = {f"e{k}": jj.Event(f"Surv(stop, cause == {k}) ~ arm", baseline="exponential") for k in (1, 2)}
    make_model("y ~ 1 + (1 | id)", events).sample(cohort[0], subjects, seed=1, prior_only=True).save("fit.nc")
    write_inputs(cohort[0][:0], subjects[:2])
    command_line = (
        f"predict fit.nc {TABLE_OPTIONS} --landmark last --horizon 1 --horizon 2 --quantity risk --quantity occupancy"
    )
    run_command(f"{command_line} --out risks.csv")
    np.testing.assert_allclose(pd.read_csv("risks.csv").groupby(["id", "time"])["estimate"].sum(), 1)
    write_inputs(cohort[0][:0], subjects[:2].assign(arm="c"))
    assert_rejected(command_line, "'arm' has 'c'")


def test_invalid_paths_and_options_are_rejected_before_sampling(working_directory, monkeypatch):
    monkeypatch.setattr(jj.JointModel, "sample", None)
    before = (working_directory / "visits.csv").read_bytes()
    assert_rejected(f"fit model.toml {TABLE_OPTIONS} --out ./visits.csv", "would be overwritten")
    assert_rejected(f"{FIT_COMMAND} --checkpoint fit.nc", "would be overwritten")
    assert_rejected(f"fit model.toml {TABLE_OPTIONS} --out absent/fit.nc", "does not exist")
    assert_rejected(FIT_COMMAND.replace("visits.csv", "absent.csv"), "no file absent.csv")
    assert_rejected(FIT_COMMAND.replace("model.toml", "visits.csv"), "not valid TOML")
    assert_rejected(f"{FIT_COMMAND} --map --draws 10", "--draws is for sampling")
    assert_rejected("fit model.toml --out fit.nc", "Give the tables")
    assert_rejected("summary visits.csv", "not a saved fit")
    assert_rejected("summary fit.nc --out fit.doc", "End its name with")
    assert_rejected(f"predict fit.nc {TABLE_OPTIONS} --landmark 1 --horizon 2,5", "decimal point")
    assert_rejected(f"predict fit.nc {TABLE_OPTIONS} --landmark 2024-01-31 --horizon 2", "needs --since")
    assert_rejected(f"{FIT_COMMAND} --unit days", "needs --since")
    assert (working_directory / "visits.csv").read_bytes() == before


def test_demo_writes_readable_input_files(working_directory):
    assert "jaxjoint fit" in run_command("demo --files pbc").stderr
    assert list(read_model(working_directory / "pbc" / "model.toml").markers) == ["bili"]
    pd.testing.assert_frame_equal(jj.read_table("pbc/subjects.csv"), jj.datasets.pbc()[1])
    assert_rejected("demo --files pbc", "already exists")


def test_model_serialization_round_trips():
    priors = {"death": jj.Ridge(0.3), ("death", "age"): jj.StudentT(3, -1e-7, 0.1), ("random", "cor"): jj.LKJ(1)}
    for joint_model in (
        *(scenario.model for scenario in SCENARIOS.values()),
        make_model(priors=priors),
        make_model(baseline="weibull", priors="flat"),
    ):
        assert jj.JointModel(**parse_model_arguments(serialize_model(joint_model))) == joint_model
    text = (
        MODEL_TOML
        + '[priors]\ndeath."*" = "Ridge(0.3)"\n'
        + 'death.age = "jj.StudentT(3, mean=-1e-7, scale=.1)"\nrandom.cor = "LKJ(1)"'
    )
    assert jj.JointModel(**parse_model_arguments(tomllib.loads(text))) == replace(
        make_model(baseline="weibull"), priors=priors
    )


@pytest.mark.parametrize("value", [1, 2.5, True, "text", [], [[1], {}], {"a": 1}])
def test_toml_value_of_any_type_gives_model_or_model_error(value):
    serialized = serialize_model(make_model())
    outcomes = []
    sections = [serialized, serialized["markers"], serialized["markers"]["y"], serialized["events"]["death"]]
    keys = [jj.JointModel.__dataclass_fields__, ["y"], jj.Marker.__dataclass_fields__, jj.Event.__dataclass_fields__]
    for section, key in (
        (section, key) for section, section_keys in zip(sections, keys, strict=True) for key in section_keys
    ):
        original = dict(section)
        section[key] = value
        try:
            outcomes.append(jj.JointModel(**parse_model_arguments(serialized)))
        except jj.ModelError:
            outcomes.append(None)
        section.clear()
        section.update(original)
    assert outcomes.count(None) > 0.8 * len(outcomes)


@pytest.mark.parametrize("name", ["fit.csv", "fit.html", "missing/fit.nc", "x" * 250 + ".nc"])
def test_invalid_output_path_is_rejected_before_fit(name, monkeypatch):
    monkeypatch.delattr(jj.JointModel, "sample")
    assert_rejected(f"fit model.toml {TABLE_OPTIONS} --out {name}", name)


def test_report_and_predict_validate_options(cohort, reference_fit):
    reference_fit.save("fit.nc")
    assert_rejected("report fit.nc --out report.pdf", "report.pdf", ".html")
    visits, subjects = (table[table["id"] < 3] for table in cohort)
    write_inputs(visits, subjects.assign(age=[60, 60, 22_000]))
    command_line = f"predict fit.nc {TABLE_OPTIONS} --landmark 0 --horizon 1"
    assert_rejected(command_line, "age = 22000", "--out-of-range")
    assert read_command_output(f"{command_line} --out-of-range omit")["estimate"].isna().tolist() == [
        False,
        False,
        True,
    ]
    assert_rejected(f"{command_line} --scale original", "--markers")


def test_use_cache_rejects_group_accessible_directory(working_directory):
    (working_directory / "open").mkdir()
    (working_directory / "open").chmod(0o770)
    with pytest.raises(jj.DataError, match="only the current user"):
        jj.use_cache(working_directory / "open")


@pytest.mark.slow
def test_sigterm_saves_checkpoint_and_resumed_fit_uses_compilation_cache(working_directory):
    command = [
        sys.executable,
        "-m",
        "jaxjoint",
        *FIT_COMMAND.split(),
        "--checkpoint",
        "run",
        "--draws",
        "4000",
        "--quiet",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not (working_directory / "run").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert (working_directory / "cache").stat().st_mode & 0o077 == 0
    before = set(os.listdir(working_directory / "cache"))
    subprocess.run(command, check=True)
    assert set(os.listdir(working_directory / "cache")) - {"verified.json"} == before
