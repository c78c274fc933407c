"""All the code in the manual and the README runs. Each page starts with the tutorial's variables."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import chdir
from importlib import import_module

import jax
import pytest
from matplotlib import pyplot
from support.paths import ROOT

import jaxjoint as jj
from jaxjoint.cli import app
from jaxjoint.spec.serialization import parse_model_arguments

TUTORIAL = ROOT / "docs/tutorial.md"
R_PAGE = ROOT / "docs/r.md"
CODE_BLOCK_PATTERN = re.compile(r'(?ms)^```(\w*)(?: title="(.*?)")?\n(.*?)^```$')
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if CODE_BLOCK_PATTERN.search(path.read_text()) and path != R_PAGE
]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:Pareto k is above")]


def run_python_block(code, title, namespace, monkeypatch):
    if include_match := re.fullmatch(r'--8<-- "(.*)"\n', code):
        assert ROOT / include_match[1] in ROOT.glob("examples/*.py")  # test_examples.py runs these
    elif title:  # the block extends a module of the package; monkeypatch removes its registry entry afterwards
        module_namespace = vars(import_module(title.removesuffix(".py").replace("/", ".")))
        registry_name, key = re.search(r'(?m)^(\w+)\["(\w+)"\] =', code).groups()
        monkeypatch.setitem(module_namespace[registry_name], key, None)
        exec(code, dict(module_namespace))
    else:
        exec(code, namespace)


def run_shell_block(code, *_):
    """Run a shell block. Commands that would install, test or submit a job are only validated."""
    assert subprocess.run(["bash", "-n"], input=code, text=True).returncode == 0
    for program, *arguments in filter(None, (shlex.split(line, comments=True) for line in re.split(r"\n|&&", code))):
        if program == "jaxjoint":
            assert not app(["--no-cache", *arguments], standalone_mode=False)
        elif program == "cd":
            os.chdir(*arguments)
        elif program == "make":
            assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "pip":
            assert set(arguments[1].strip(".[]").split(",")) <= set(EXTRAS)
        else:
            assert program == "srun"


def check_toml_block(code, *_):
    assert jj.JointModel(**parse_model_arguments(tomllib.loads(code))).posterior(*jj.datasets.pbc()).labels


def run_page(page, namespace):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(jax.distributed, "initialize", lambda **_: None)  # this process is the whole cluster
        for language, title, code in CODE_BLOCK_PATTERN.findall(page.read_text()):
            {"python": run_python_block, "sh": run_shell_block, "toml": check_toml_block, "text": lambda *_: None}[
                language
            ](code, title, namespace, monkeypatch)
    pyplot.close("all")
    return namespace


@pytest.fixture(scope="module")
def tutorial_namespace(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("tutorial")):
        return run_page(TUTORIAL, {})


def test_tutorial_results_match_its_text(tutorial_namespace):
    ratios = tutorial_namespace["fit"].hazard_ratios(per={"value(bili)": 0.693})
    assert ratios["estimate"].iloc[-1] == pytest.approx(2.5, abs=0.1)
    contrasts = tutorial_namespace["curves"].query("contrast and quantity == 'survival'")
    assert ((contrasts["lower"] < 0) & (contrasts["upper"] > 0)).tolist() == [True, True]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != TUTORIAL], ids=lambda path: str(path.relative_to(ROOT))
)
@pytest.mark.slow_cases(
    "docs/checks.md", "docs/command.md", "docs/how-to/association.md", "docs/oncology.md", "docs/scale.md"
)
def test_page_code_runs(page, tutorial_namespace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {name: tutorial_namespace[name] for name in ("jj", "visits", "subjects", "model", "fit")}
    for name in ("visits", "subjects"):
        jj.write_table(namespace[name], f"{name}.csv")
        jj.write_table(namespace[name], f"{name}-0.parquet")
    assert run_page(page, namespace)["fit"].converged


def test_r_page_runs(tmp_path):
    rscript = ROOT / ".venv/r/bin/Rscript"
    if not rscript.exists():
        pytest.skip("`make r` installs R and reticulate")
    (tmp_path / "page.R").write_text("".join(code for *_, code in CODE_BLOCK_PATTERN.findall(R_PAGE.read_text())))
    env = os.environ | {"RETICULATE_PYTHON": sys.executable}
    result = subprocess.run([rscript, "page.R"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "As known on 1979-06-01" in (tmp_path / "patient.html").read_text()
    assert ("death", "arm[T.D-penicillamine]") in jj.load(tmp_path / "fit.nc").summary().index
