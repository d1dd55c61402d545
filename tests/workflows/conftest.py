import numpy as np
import pytest
from workflows.linear_study import fit_model, random_slope, simulate_study


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    """Unfinished jobs write a journal to the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def table():
    rng = np.random.default_rng(3)
    weight, sex = rng.uniform(50, 90, 40).round(), rng.choice(["F", "M"], 40, p=[0.6, 0.4])
    return simulate_study(
        40, 1, intercept_shift=0.2 * (weight - 70), WT=weight, SEX=sex, SITE=np.ones(40), AGE=rng.uniform(20, 70, 40)
    )


@pytest.fixture(scope="session")
def parent(table):
    return fit_model(random_slope, table)


@pytest.fixture
def saved_fit_path(parent, tmp_path):
    parent.save(tmp_path / "run.fit")
    return tmp_path / "run.fit"
