"""The disk cache of machine code: what it is keyed by, and that no state of the directory changes a result."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite
import numpy as np
import platformdirs
import pytest

import monro as mo
from monro.allocation import Design, analyse
from monro.compiler import FLOATS, INTS, ModuleBuilder, compile_static_module, make_symbol
from monro.compiler.codegen import reuse
from monro.compiler.runtime import native
from monro.storage import disk_cache, fingerprint
from monro.storage.disk_cache import compute_key, read_entry, write_entry
from monro.storage.permissions import is_private_descriptor

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX permissions")
KEY = compute_key("example")


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MONRO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("MONRO_NO_CACHE", raising=False)
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def is_compiled(monkeypatch):
    """A function that checks a kernel as a new process would load it, and returns whether LLVM compiled it."""
    calls, compile_object_code = [], native._compile_object_code
    monkeypatch.setattr(native, "_compile_object_code", lambda *a: calls.append(a) or compile_object_code(*a))

    def run_kernel(factor=3.0):
        native._load_library.cache_clear()
        calls.clear()
        module = ModuleBuilder(lane_count=4)
        values = module.add_function("scale", values=FLOATS).buffers["values"]
        values.lanes[0] = values.lanes[0] * factor
        array = np.arange(4.0)
        module.compile_kernels()["scale"](values=array)
        assert array.tolist() == [0, factor, 2 * factor, 3 * factor]
        return bool(calls)

    return run_kernel


def test_code_is_reused_only_for_equal_text_processor_version_and_options(is_compiled, monkeypatch):
    assert [is_compiled(), is_compiled(), is_compiled(5.0), is_compiled(5.0)] == [True, False, True, False]
    monkeypatch.setenv("MONRO_CPU", "generic")
    assert [is_compiled(), is_compiled()] == [True, False]
    monkeypatch.setattr(llvmlite, "__version__", "0.0.1")
    assert [is_compiled(), is_compiled()] == [True, False]
    monkeypatch.setattr(native, "_MODULE_SOURCE", b"other passes")
    assert [is_compiled(), is_compiled()] == [True, False]


def test_modules_share_the_code_of_mathematical_and_separate_functions(monkeypatch):
    compiled_units, compile_object_code = [], native._compile_object_code
    monkeypatch.setattr(native, "_compile_object_code", lambda *a: compiled_units.append(a) or compile_object_code(*a))
    native._load_library.cache_clear()
    for offset, expected_count in ((1.0, 3), (2.0, 4)):
        module = ModuleBuilder(lane_count=4)
        subroutine, f = (module.add_function(name, values=FLOATS) for name in ("exponentiate", "run"))
        subroutine.buffers["values"].lanes[0] = mo.exp(subroutine.buffers["values"].lanes[0])
        module.separate_functions(subroutine)
        f.call_function(subroutine, **f.buffers)
        f.buffers["values"].lanes[0] = mo.log(f.buffers["values"].lanes[0] + offset)
        module.compile_kernels()["run"](values=(array := np.arange(4.0)))
        assert array == pytest.approx(np.log(np.exp(np.arange(4.0)) + offset), rel=1e-15)
        assert len(compiled_units) == expected_count


def test_key_depends_on_processor_features():
    targets = [native.CompileTarget("x86_64-unknown-linux-gnu", "znver4", f"{sign}avx512f") for sign in "+-"]
    assert native.compute_code_key("", targets[0]) != native.compute_code_key("", targets[1])


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: b + b"\0", lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]],
    ids=["empty", "truncated", "extended", "flipped bit"],
)
def test_damaged_entry_is_compiled_again_and_replaced(is_compiled, directory, damage):
    is_compiled()
    (path,) = directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [is_compiled(), is_compiled()] == [True, False]


def test_entry_under_another_key_is_not_loaded(is_compiled, directory):
    is_compiled(5.0)
    (other_path,) = directory.iterdir()
    is_compiled()
    (path,) = set(directory.iterdir()) - {other_path}
    other_path.replace(path)
    assert is_compiled()


@posix_only
def test_directory_and_entries_are_private_under_any_umask(is_compiled, directory):
    umask = os.umask(0)
    try:
        is_compiled()
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in (directory, *directory.iterdir())] == [0o700, 0o600]


@posix_only
@pytest.mark.parametrize("write_bit", [0o020, 0o002])
def test_directory_or_entry_that_others_can_write_is_not_used(is_compiled, directory, write_bit):
    is_compiled()
    (path,) = directory.iterdir()
    path.chmod(0o600 | write_bit)
    assert [is_compiled(), is_compiled()] == [True, False]
    directory.chmod(0o700 | write_bit)
    assert is_compiled() and is_compiled(5.0)
    assert list(directory.iterdir()) == [path]


@posix_only
def test_directory_of_another_user_is_not_used(is_compiled, monkeypatch):
    is_compiled()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert is_compiled()


@posix_only
@pytest.mark.parametrize("kind", ["link", "pipe", "directory"])
def test_entry_that_is_not_a_regular_file_is_not_loaded(is_compiled, directory, tmp_path, kind):
    is_compiled()
    (path,) = directory.iterdir()
    moved_path = path.rename(tmp_path / "moved")
    {"link": lambda: path.symlink_to(moved_path), "pipe": lambda: os.mkfifo(path), "directory": path.mkdir}[kind]()
    assert is_compiled()
    assert list(directory.iterdir()) == [path]


@pytest.mark.parametrize(
    ("descriptor", "expected"),
    [
        ("O:S-1-5-21-7D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;FA;;;OW)", True),
        ("O:BAD:AI(A;ID;FA;;;S-1-5-21-7)(A;ID;0x1200a9;;;BU)(A;;FRFX;;;WD)(D;;FA;;;AN)", True),
        ("O:S-1-5-21-8D:(A;;FA;;;S-1-5-21-7)", False),
        ("O:S-1-5-21-7D:(A;;FA;;;S-1-5-21-7)(A;;FA;;;S-1-5-21-8)", False),
        ("O:S-1-5-21-7D:(A;;FA;;;S-1-5-21-7)(A;ID;0x1301bf;;;AU)", False),
        ("O:S-1-5-21-7D:(A;;FRWD;;;BU)", False),
        ("O:S-1-5-21-7D:NO_ACCESS_CONTROL", False),
        ("O:S-1-5-21-7", False),
    ],
)
def test_windows_access_list_is_private_only_without_other_writers(descriptor, expected):
    assert is_private_descriptor(descriptor, "S-1-5-21-7") == expected


def test_switch_prevents_reads_and_writes(is_compiled, directory, monkeypatch):
    monkeypatch.setenv("MONRO_NO_CACHE", "1")
    assert is_compiled() and not directory.parent.exists()
    monkeypatch.setenv("MONRO_NO_CACHE", "0")
    assert [is_compiled(), is_compiled()] == [True, False]
    monkeypatch.setenv("MONRO_NO_CACHE", "1")
    assert is_compiled()


def test_default_directory_is_that_of_platformdirs(is_compiled, tmp_path, monkeypatch):
    monkeypatch.delenv("MONRO_CACHE_DIR")
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda name, **_: str(tmp_path / name))
    is_compiled()
    assert len(list((tmp_path / "monro" / "kernels").iterdir())) == 1
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda name, **_: "~/.cache")
    assert is_compiled() and not (tmp_path / "~").exists()


def test_unwritable_cache_costs_only_time(is_compiled, directory, monkeypatch):
    def raise_error(*arguments):
        raise PermissionError

    directory.parent.touch()  # The directory cannot be created.
    assert is_compiled() and is_compiled()
    directory.parent.unlink()
    is_compiled()
    monkeypatch.setattr(os, "replace", raise_error)
    monkeypatch.setattr(os, "utime", raise_error)
    assert [is_compiled(), is_compiled(5.0), is_compiled(5.0)] == [False, True, True]
    assert len(list(directory.iterdir())) == 1


def test_least_recently_used_entries_are_evicted_and_other_files_kept(directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 35_000)
    keys = [compute_key(str(index)) for index in range(5)]
    for index, key in enumerate(keys[:3]):
        write_entry(key, bytes(10_000))
        os.utime(directory / f"{key}.kernel", (index + 1, index + 1))
    for name in ("notes.txt", f"{KEY}.kernel.0123"):  # The second is left by a process that was killed.
        (directory / name).write_bytes(bytes(10_000))
        os.utime(directory / name, (0, 0))
    assert read_entry(keys[0])
    write_entry(keys[3], bytes(10_000))
    write_entry(keys[4], bytes(40_000))
    assert {path.stem for path in directory.iterdir()} == {keys[0], keys[2], keys[3], "notes"}


def test_size_limit_holds_between_scans_of_the_directory(directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 500_000)
    scans, evict_entries = [], disk_cache._evict_entries
    monkeypatch.setattr(disk_cache, "_evict_entries", lambda path: scans.append(path) or evict_entries(path))
    for index in range(150):
        write_entry(compute_key(str(index)), bytes(5000))
        assert sum(path.stat().st_size for path in directory.iterdir()) <= 500_000
    assert len(scans) < 50


@posix_only
def test_reader_never_misses_while_entry_is_replaced():
    contents = [bytes([value]) * 200_000 for value in range(2)]
    write_entry(KEY, contents[0])
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(write_entry, KEY, contents[index % 2]) for index in range(100)]
        while not futures[-1].done():
            assert read_entry(KEY) in contents


def test_simultaneous_processes_leave_one_valid_entry(is_compiled, directory):
    script = """
import numpy as np
from monro.compiler import FLOATS, ModuleBuilder
module = ModuleBuilder(lane_count=4)
values = module.add_function("scale", values=FLOATS).buffers["values"]
values.lanes[0] = values.lanes[0] * 3.0
module.compile_kernels()["scale"](values=(array := np.ones(4)))
assert array.sum() == 12
"""
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [process.wait(60) for process in processes] == [0, 0]
    assert not is_compiled()
    assert len(list(directory.iterdir())) == 1


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A source tree in place of monro's, which counts as imported after any modification."""
    (tmp_path / "package" / "nested").mkdir(parents=True)
    (tmp_path / "package" / "nested" / "constants.py").write_text("FACTOR = 3\n")
    monkeypatch.setattr(fingerprint, "PACKAGE_DIRECTORY", str(tmp_path / "package"))
    monkeypatch.setattr(fingerprint, "_IMPORTED_DIRECTORY", os.path.realpath(tmp_path / "package"))
    monkeypatch.setattr(fingerprint, "_IMPORT_TIME", time.time() + 1000)
    return tmp_path / "package"


@pytest.fixture
def run_static_module(package, monkeypatch):
    """A function that returns the result of a kernel whose IR depends on `package`, and whether the IR was built."""
    calls = []
    monkeypatch.setattr(reuse, "_get_initial_fingerprint", fingerprint.compute_source_fingerprint)

    def build_module(offset):
        calls.append(offset)
        factor = float((package / "nested" / "constants.py").read_text().split()[-1])
        module = ModuleBuilder(lane_count=1)
        f = module.add_function("scale", value=float, out=FLOATS, count=int, counts=INTS)
        f.buffers["out"][0] = f.scalars["value"] * factor + offset
        f.buffers["counts"][0] = f.scalars["count"]
        module.sizes["counts"] = 1
        return module

    build_module.__module__, build_module.__qualname__ = "monro.example", "build_module"

    def run_kernel(offset=0):
        native._load_library.cache_clear()
        calls.clear()
        kernels = compile_static_module(build_module, offset)
        out, counts = np.zeros(1), np.zeros(kernels.sizes["counts"], np.int64)
        kernels["scale"](counts=counts, value=2, count=7, out=out)
        assert counts[0] == 7
        return out[0], bool(calls)

    return run_kernel


def test_static_module_is_built_again_after_any_change_to_its_inputs(run_static_module, package, monkeypatch):
    assert [run_static_module(offset) for offset in (0, 0, 1, 1)] == [(6, True), (6, False), (7, True), (7, False)]
    path = package / "nested" / "constants.py"
    status = path.stat()
    path.write_text("FACTOR = 4\n")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [run_static_module(), run_static_module()] == [(8, True), (8, False)]
    (package / "added.py").touch()
    assert run_static_module() == (8, True)
    monkeypatch.setenv("MONRO_CPU", "generic")
    assert run_static_module() == (8, True)
    monkeypatch.setattr(np, "__version__", "0.1")
    assert run_static_module() == (8, True)


def test_static_module_is_built_again_if_either_entry_was_evicted(run_static_module, directory):
    run_static_module()
    for path in list(directory.iterdir()):
        path.unlink()
        assert [run_static_module(), run_static_module()] == [(6, True), (6, False)]


@pytest.mark.parametrize(("name", "value"), [("_IMPORT_TIME", 0), ("_IMPORTED_DIRECTORY", "previous release")])
def test_source_that_changed_after_the_import_is_not_used_as_a_key(run_static_module, monkeypatch, name, value):
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, name, value)
        assert [run_static_module(), run_static_module()] == [(6, True), (6, True)]
    assert run_static_module() == (6, True)


def test_source_that_changed_after_the_first_kernel_is_not_used_as_a_key(run_static_module, package, monkeypatch):
    initial_fingerprint = fingerprint.compute_source_fingerprint()
    monkeypatch.setattr(reuse, "_get_initial_fingerprint", lambda: initial_fingerprint)
    (package / "added.py").touch()
    assert [run_static_module(), run_static_module()] == [(6, True), (6, True)]


def test_unequal_arguments_have_unequal_descriptions():
    x, y = make_symbol("x"), make_symbol("y")
    values = [1, 1.0, True, "1", (1,), ((1,),), 0.0, -0.0, x, y, x + y, y + x, (x, y), (y, x), (x, x), x * 0.1]
    values += [x * np.nextafter(0.1, 1), mo.observe.Poisson(x), mo.observe.Poisson(y), mo.observe.Prediction(x)]
    descriptions = {reuse._describe_call(make_symbol, (value,)) for value in values}
    assert len(descriptions - {None}) == len(values)


def test_call_that_the_source_does_not_determine_has_no_description():
    class Subclass(mo.observe.Prediction):
        pass

    assert reuse._describe_call(lambda: None, ()) is None
    for value in (Subclass(1.0), np.ones(2), {1}, len, ModuleBuilder()):
        assert reuse._describe_call(make_symbol, (value,)) is None


def test_machine_code_does_not_depend_on_data_values(monkeypatch):
    """Other values of the same kinds compile no new IR, so no value is a constant in the IR."""

    @mo.model
    def model(WT, SEX=mo.Categorical("F", "M"), cl=mo.LogNormal(3), v=mo.LogNormal(30), b=mo.Real(0), a=mo.Positive(1)):
        return mo.observe.Normal(mo.pk(cl=cl * mo.exp(b * WT), v=v * mo.where(SEX == "F", 0.9, 1)), sd=a)

    @mo.model
    def linear_model(WT, intercept=mo.Normal(3, sd=1), slope=mo.Real(0), a=mo.Positive(1)):
        return mo.observe.Normal(intercept + slope * WT, sd=a)

    def run_engines(seed):
        generator = np.random.default_rng(seed)
        subject_count = 8 + seed
        covariates = {"WT": generator.uniform(50, 90, subject_count), "SEX": np.resize(["F", "M"], subject_count)}
        times = np.sort(generator.uniform(1, 20, 3 + seed))
        design = mo.regimen(generator.uniform(100, 200), times=times, subjects=subject_count, **covariates)
        records = mo.simulate(model, design, seed=seed).records(0)
        mo.fit(model, records, threads=1, iterations=5)
        mo.fit(linear_model, records, threads=1, iterations=5)
        analyse(Design("fair", 8), arms="ABBABBAB", outcomes=[0, 1, seed % 2, 0, 1, seed % 2, 1, 1], delays=0)
        rows = generator.normal(seed, 1 + seed, (300 + seed, 2)) + 9 * (generator.random((300 + seed, 1)) < 0.5)
        mo.stream.OnlineGaussianMixture(2, random_state=seed).fit(rows)

    ir_texts, load_library = set(), native._load_library
    monkeypatch.undo()  # The session's cache already has most of this code.
    monkeypatch.setattr(reuse, "_get_initial_fingerprint", lambda: None)
    monkeypatch.setattr(native, "_load_library", lambda text, target: ir_texts.add(text) or load_library(text, target))
    run_engines(1)
    first_count = len(ir_texts)
    run_engines(2)
    assert len(ir_texts) == first_count > 0


def test_second_process_builds_no_ir_and_gives_the_same_fit(project_root):
    script = """
import sys
import monro as mo
from monro.compiler import ModuleBuilder
if sys.argv[1] == "second":
    del ModuleBuilder.add_function
fit = mo.fit(mo.load_model("theophylline.py"), "data/theophylline.csv", method="newton", threads=1)
print(fit.values, fit.minus_2_log_likelihood)
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script, run], cwd=project_root / "examples")
        for run in ("first", "second")
    )
    assert first == second
