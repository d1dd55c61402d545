import platform

import numpy as np
import pytest

import monro as mo
from monro.compiler import CompileTarget, compile_to_assembly
from monro.population.sampling.entry_points import build_sampler_module


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (CompileTarget("x86_64-pc-windows-msvc", "x86-64-v3"), "vfmadd"),
        (CompileTarget("arm64-apple-darwin", "apple-m1"), "fmla"),
    ],
)
def test_the_sampler_compiles_for_other_platforms(target, instruction):
    assert instruction in compile_to_assembly(build_sampler_module().render_units(), target)


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs an x86-64 processor")
def test_a_fit_without_avx512_agrees(project_root, monkeypatch):
    paths = project_root / "examples/theophylline.py", project_root / "examples/data/theophylline.csv"
    native = mo.fit(*paths)
    monkeypatch.setenv("MONRO_CPU", "x86-64-v3")
    older = mo.fit(*paths)
    assert older.arrived
    assert np.abs((older.table.value - native.table.value) / native.table.se).max() < 0.2
