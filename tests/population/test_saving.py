import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import monro as mo
from monro.population.result.fit import Interrupted
from monro.population.result.saving import FORMAT_VERSION
from monro.storage import archive

STORED_DIRECTORY = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def fit(project_root):
    return mo.fit(project_root / "examples/theophylline.py", project_root / "examples/data/theophylline.csv")


def test_saved_fit_round_trips(fit, tmp_path):
    fit.save(tmp_path / "a.fit")
    loaded = mo.load(tmp_path / "a.fit")
    assert str(loaded) == str(fit)
    assert json.dumps(loaded.summary()) == json.dumps(fit.summary())
    assert (loaded.model.source, loaded.versions["monro"]) == (fit.model.source, mo.__version__)
    for name in ("trace", "individuals", "table"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(fit, name))
    np.testing.assert_array_equal(loaded.covariance, fit.covariance)
    assert mo.fit(loaded.model, loaded.data).values == fit.values


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_file_of_every_format_version_loads_with_the_same_likelihood(version):
    """The stored model has every kind of component. Its recomputed likelihood must equal the stored one."""
    stored = mo.load(STORED_DIRECTORY / f"version-{version}.fit")
    recomputed = mo.evaluate(stored.fitted_model, stored.data)
    assert recomputed.minus_2_log_likelihood == pytest.approx(stored.minus_2_log_likelihood, abs=0.7)
    assert len({type(observation_model) for _, observation_model in stored.model.observations}) == 10
    assert len(stored.trace) > 12
    assert stored.verdict in str(stored)


def test_version_1_is_migrated_and_saved_again_without_loss(tmp_path):
    stored = mo.load(STORED_DIRECTORY / "version-1.fit")
    assert (stored.route, stored.objective, stored.exact_distance) == ("saem", "exact", None)
    assert (stored.settings.method, stored.settings.covariance) == ("newton", "information")
    stored.save(tmp_path / "a.fit")
    assert json.dumps(mo.load(tmp_path / "a.fit").summary()) == json.dumps(stored.summary())


def test_stored_fit_of_an_approximate_method_keeps_its_objective():
    stored = mo.load(STORED_DIRECTORY / "version-2-fo.fit")
    assert (stored.route, stored.objective, stored.settings.covariance) == ("fo", "fo", "sandwich")
    exact = mo.evaluate(stored.fitted_model, stored.data).minus_2_log_likelihood
    assert stored.exact_distance.minus_2_log_likelihood == pytest.approx(exact, abs=0.2)
    assert stored.resume().minus_2_log_likelihood == pytest.approx(stored.minus_2_log_likelihood, abs=0.01)


def test_loading_does_not_execute_the_stored_source(fit, tmp_path):
    from dataclasses import replace

    marker = tmp_path / "ran"
    replace(fit, model=replace(fit.model, source=f"open({str(marker)!r}, 'w')")).save(tmp_path / "a.fit")
    assert mo.load(tmp_path / "a.fit").resume().arrived
    assert not marker.exists()


def test_corrupt_foreign_and_newer_files_are_rejected(fit, tmp_path, run_cli):
    path = tmp_path / "a.fit"
    fit.save(path)
    intact = path.read_bytes()
    for content in (intact[: len(intact) // 2], b"", b"ID,TIME\n", intact[:300] + bytes(200) + intact[500:]):
        path.write_bytes(content)
        with pytest.raises(mo.InputError, match="cut short or damaged"):
            mo.load(path)
    with zipfile.ZipFile(path, "w") as foreign_archive:
        foreign_archive.writestr("sheet.xml", "<a/>")
    assert run_cli("resume", path).exit_code == 2
    archive.save_archive(path, "fit", FORMAT_VERSION + 1, {}, {})
    with pytest.raises(mo.InputError, match="Upgrade monro"):
        mo.load(path)
    path.unlink()
    archive.save_archive(path, "stream state", 1, {}, {})
    with pytest.raises(mo.InputError, match="holds a 'stream state'"):
        mo.load(path)


def test_failed_save_leaves_the_existing_file_intact(fit, tmp_path, monkeypatch):
    path = tmp_path / "a.fit"
    path.write_bytes(b"earlier work")

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        fit.save(path)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("a.fit", b"earlier work")]


@pytest.mark.parametrize("interrupted_iteration", [3, 13])
def test_keyboard_interrupt_saves_the_progress(
    fit, project_root, tmp_path, run_cli, monkeypatch, interrupted_iteration
):
    def raise_interrupt(self, iteration, entry):
        if iteration == interrupted_iteration:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("monro.population.estimation.progress.Progress.__call__", raise_interrupt)
        with pytest.raises(Interrupted):
            mo.fit(fit.model, fit.data)
        paths = project_root / "examples/theophylline.py", project_root / "examples/data/theophylline.csv"
        result = run_cli("fit", *paths, "--start", "cl=9", "--save", tmp_path / "a.fit", "--json")
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (1, "interrupted")
    saved = mo.load(tmp_path / "a.fit")
    assert saved.values["cl"] == saved.trace.cl.iloc[-1] < 5
    assert saved.resume().values == pytest.approx(fit.values, rel=0.02)
