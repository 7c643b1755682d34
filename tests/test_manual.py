"""The manual's examples run, and the README shows what its example prints."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

matplotlib.use("agg")
ROOT = Path(__file__).parent.parent


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def run_page(page):
    namespace = {"__name__": __name__}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), namespace)
    plt.close("all")
    return namespace


def run_example(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "figure.png")])
    namespace = runpy.run_path(str(ROOT / "docs" / "examples" / name))
    assert (tmp_path / "figure.png").stat().st_size > 0
    return namespace


@pytest.mark.filterwarnings("error::jaxdr.InferenceWarning", "error::jaxdr.OverlapWarning")
@pytest.mark.parametrize(
    "page", [page.name for page in sorted(ROOT.glob("docs/*.md")) if blocks(page)]
)
def test_page_runs_without_warnings(page):
    assert "jaxdr" in run_page(ROOT / "docs" / page)


@pytest.mark.optimised
def test_readme_shows_its_real_output(capsys):
    run_page(ROOT / "README.md")
    assert capsys.readouterr().out.split() == blocks(ROOT / "README.md", "text")[0].split()


@pytest.mark.optimised
def test_quitting_smoking_adds_about_three_kilograms(tmp_path, monkeypatch):
    fit = run_example("nhefs.py", tmp_path, monkeypatch)["fit"]
    effects = fit.table().query("estimand == 'ate'")
    assert effects["estimate"].between(3.2, 3.5).all()
    assert effects["se"].between(0.45, 0.56).all()
    assert not fit.overlap().poor


@pytest.mark.optimised
def test_slopes_rank_two_treatments_wrongly(tmp_path, monkeypatch):
    tables = run_example("two_treatments.py", tmp_path, monkeypatch)["tables"]
    estimate, se = np.array([table[["estimate", "se"]].iloc[-1] for table in tables.values()]).T
    assert (abs(estimate - [2.7714, 0, -3, 3, -1.8095, 0.5, -2, 3]) < 3.5 * se).all()
