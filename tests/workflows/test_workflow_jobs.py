"""Jobs give identical results on every executor, and resume from their journals."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from workflows.linear_study import fit_model, random_slope

import monro as mo
from monro import executors

SAMPLE_DIRECTORY = Path(__file__).parent / "files"


class CountingExecutor(Executor):
    """Runs tasks synchronously, and fails those after the first `success_limit` with `error`."""

    def __init__(self, success_limit=10**9, error=None):
        self.task_count, self.success_limit, self.error = 0, success_limit, error

    def submit(self, function, *arguments):
        future = Future()
        self.task_count += 1
        if self.task_count > self.success_limit:
            future.set_exception(self.error)
        else:
            future.set_result(function(*arguments))
        return future


def is_same_result(first, second):
    return json.dumps(first.to_dict()) == json.dumps(second.to_dict())


def count_finished_tasks(path):
    return path.read_bytes().count(b'"task"') if path.exists() else 0


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(scope="module")
def serial_result(parent):
    return mo.bootstrap(parent, 60, workers=1)


def test_thread_pool_matches_serial_result(parent, serial_result):
    with ThreadPoolExecutor(3) as pool:
        assert is_same_result(mo.bootstrap(parent, 60, executor=pool), serial_result)
    assert not is_same_result(mo.bootstrap(parent, 60, seed=2, workers=1), serial_result)


def test_script_without_main_guard_runs_once_with_process_pool(saved_fit_path, serial_result, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import monro as mo\nprint('once')\nmo.bootstrap('run.fit', 60, workers=2).save('out')\n")
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True, timeout=120)
    assert process.stdout == "once\n"
    assert is_same_result(mo.load_workflow("out"), serial_result)
    assert not list(tmp_path.glob("*.partial"))


NESTED_JOB_SCRIPT = """
import multiprocessing, os, sys
from concurrent.futures import ProcessPoolExecutor
import monro as mo

def run_job(workers):
    return mo.bootstrap("run.fit", 4, workers=workers, progress=False).estimates

expected = run_job(2)
context = multiprocessing.get_context("fork")
with context.Pool(1) as pool:  # Its workers are daemonic.
    assert pool.apply(run_job, [2]) == expected
with ProcessPoolExecutor(1, context) as pool:
    assert list(pool.map(run_job, [None, 2])) == [expected] * 2
if not (pid := os.fork()):
    sys.exit(run_job(2) != expected)
assert os.waitpid(pid, 0)[1] == 0
assert run_job(2) == expected
"""


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
def test_job_runs_in_processes_forked_after_another_job(saved_fit_path):
    subprocess.run([sys.executable, "-c", NESTED_JOB_SCRIPT], check=True, timeout=240)


def test_job_runs_inside_the_only_thread_of_a_dask_worker(parent):
    distributed = pytest.importorskip("distributed")

    def run_job(uses_cluster):
        executor = distributed.get_client() if uses_cluster else None
        return mo.bootstrap(parent, 4, executor=executor, progress=False).estimates

    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        results = [client.submit(run_job, uses_cluster).result(timeout=120) for uses_cluster in (False, True)]
    assert results == [mo.bootstrap(parent, 4, workers=1).estimates] * 2


@pytest.mark.parametrize("signal_name", ["SIGTERM"] if sys.platform == "win32" else ["SIGINT", "SIGKILL"])
def test_signalled_command_stores_finished_tasks_and_leaves_no_workers(
    saved_fit_path, serial_result, parent, tmp_path, signal_name
):
    code = "import signal; signal.signal(2, signal.default_int_handler); from monro.cli import main; main()"
    options = ["--replicates", "5000", "--workers", "2", "--save", "job"]
    with subprocess.Popen(
        [sys.executable, "-c", code, "bootstrap", saved_fit_path, *options], stderr=subprocess.PIPE
    ) as process:
        wait_until(lambda: count_finished_tasks(tmp_path / "job") >= 10)
        process.send_signal(getattr(signal, signal_name))
        _, stderr = process.communicate(timeout=60)  # The pipe stays open while any worker is alive.
    assert b"Traceback" not in stderr
    assert is_same_result(
        mo.bootstrap(parent, 60, executor=(executor := CountingExecutor()), save="job"), serial_result
    )
    assert executor.task_count <= 51


def test_dask_cluster_matches_serial_result_after_worker_is_killed(
    parent, saved_fit_path, serial_result, run_cli, tmp_path
):
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None, "silence_logs": 50}
    with distributed.LocalCluster(n_workers=0, **loopback) as cluster:
        address, journal = cluster.scheduler_address, tmp_path / "job"
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--host", "127.0.0.1"]
        command += ["--nthreads", "1", "--no-nanny", "--no-dashboard"]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
        task_counts_at_kill = []

        def kill_worker():
            wait_until(lambda: count_finished_tasks(journal) >= 5)
            workers[0].kill()
            task_counts_at_kill.append(count_finished_tasks(journal))

        try:
            wait_until(lambda: len(cluster.scheduler.workers) == 2)
            kill_thread = threading.Thread(target=kill_worker)
            kill_thread.start()
            command_result = run_cli(
                "bootstrap", saved_fit_path, "--replicates", 60, "--scheduler", address, "--save", journal, "--json"
            )
            kill_thread.join()
            assert task_counts_at_kill[0] < 60
            assert len(cluster.scheduler.workers) == 1
            assert json.loads(command_result.stdout)["estimates"] == serial_result.estimates
            assert is_same_result(mo.load_workflow(journal), serial_result)
            with distributed.Client(cluster, set_as_default=False) as client:
                search = mo.covariate_search(parent, "b0", ["WT", "SEX"], executor=client)
            assert is_same_result(search, mo.covariate_search(parent, "b0", ["WT", "SEX"], workers=1))
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


@pytest.mark.parametrize("listening", [False, True])
def test_unreachable_scheduler_is_an_input_error(saved_fit_path, run_cli, monkeypatch, listening):
    pytest.importorskip("distributed")
    monkeypatch.setattr(executors, "CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as test_socket:
        test_socket.bind(("127.0.0.1", 0))
        if listening:
            test_socket.listen()
        address = f"tcp://127.0.0.1:{test_socket.getsockname()[1]}"
        command_result = run_cli("bootstrap", saved_fit_path, "--scheduler", address, "--json")
    assert (command_result.exit_code, command_result.stdout) == (2, "")
    assert f"Cannot reach a Dask scheduler at '{address}'" in command_result.stderr


@pytest.mark.parametrize("save", [None, "job"])
@pytest.mark.parametrize(
    ("error", "expected_error"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(), executors.ExecutorError)]
)
def test_interrupted_job_resumes_from_finished_tasks(
    parent, serial_result, save, error, expected_error, tmp_path, capsys
):
    with pytest.raises(expected_error):
        mo.bootstrap(parent, 60, executor=CountingExecutor(12, error), save=save)
    (journal_path,) = tmp_path.iterdir()
    assert f"12 finished tasks are stored in {journal_path}" in capsys.readouterr().err
    with pytest.raises(mo.InputError, match="12 finished tasks but no result"):
        mo.load_workflow(journal_path)
    journal_path.write_bytes(journal_path.read_bytes()[:-20])  # Simulates a crash in the middle of a line.
    assert is_same_result(mo.bootstrap(parent, 60, executor=(executor := CountingExecutor()), save=save), serial_result)
    assert executor.task_count == 49
    assert journal_path.exists() == bool(save)


@pytest.mark.parametrize("save", [None, "job"])
def test_input_error_removes_the_journal_and_gives_no_hint_to_resume(parent, save, tmp_path, capsys):
    with pytest.raises(mo.DataError):
        mo.bootstrap(parent, 4, executor=CountingExecutor(2, mo.DataError()), save=save)
    assert "resume" not in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_input_error_keeps_the_saved_result_of_an_earlier_run(parent):
    expected = mo.bootstrap(parent, 2, workers=1, save="job")
    with pytest.raises(mo.DataError):
        mo.bootstrap(parent, 4, executor=CountingExecutor(0, mo.DataError()), save="job")
    assert is_same_result(mo.load_workflow("job"), expected)


def test_additional_replicates_extend_finished_job(parent, serial_result):
    mo.bootstrap(parent, 55, workers=1, save="job")
    assert is_same_result(
        mo.bootstrap(parent, 60, executor=(executor := CountingExecutor()), save="job"), serial_result
    )
    assert executor.task_count == 5


def test_covariate_search_resumes_within_a_step(parent):
    arguments = (parent, ["b0", "b1"], ["WT", "SEX"])
    expected = mo.covariate_search(*arguments, executor=(uninterrupted_executor := CountingExecutor()))
    with pytest.raises(KeyboardInterrupt):
        mo.covariate_search(*arguments, executor=CountingExecutor(6, KeyboardInterrupt()))
    assert is_same_result(mo.covariate_search(*arguments, executor=(executor := CountingExecutor())), expected)
    assert executor.task_count == uninterrupted_executor.task_count - 6


def test_file_of_another_job_is_rejected_and_unmodified(table, parent, saved_fit_path, tmp_path):
    mo.bootstrap(parent, 3, workers=1, save="job")
    original_contents = (tmp_path / "job").read_bytes(), saved_fit_path.read_bytes()
    other_covariates = replace(parent, data=mo.read(table.assign(WT=table["WT"] + 1)))
    for run_job in (
        lambda: mo.bootstrap(parent, 3, seed=2, save="job"),
        lambda: mo.bootstrap(parent, 3, stratify="SEX", save="job"),
        lambda: mo.bootstrap(other_covariates, 3, save="job"),
        lambda: mo.bootstrap(fit_model(random_slope.fixing("a"), table), 3, save="job"),
        lambda: mo.profile(parent, save="job"),
    ):
        with pytest.raises(mo.InputError, match="belongs to another job"):
            run_job()
    with pytest.raises(mo.InputError, match="not the file of a bootstrap"):
        mo.bootstrap(parent, 3, save=saved_fit_path)
    comparison = mo.compare(parent, parent)
    for path in ("job", saved_fit_path):
        with pytest.raises(mo.InputError, match="was not modified"):
            comparison.save(path)
    comparison.save("comparison")
    comparison.save("comparison")
    assert ((tmp_path / "job").read_bytes(), saved_fit_path.read_bytes()) == original_contents


@pytest.mark.parametrize("name", ["bootstrap", "comparison", "covariates", "multistart", "power", "profile"])
def test_results_of_format_1_load(name, tmp_path):
    path = SAMPLE_DIRECTORY / f"{name}_version_1.jsonl"
    result = mo.load_workflow(path)
    assert result.sound
    assert len(result.table) >= 1
    assert "lines" in str(result)
    (tmp_path / "newer").write_bytes(path.read_bytes().replace(b'"format_version": 1', b'"format_version": 99', 1))
    with pytest.raises(mo.InputError, match="Upgrade monro"):
        mo.load_workflow("newer")
    (tmp_path / "damaged").write_bytes(path.read_bytes().replace(b'{"result": {"', b'{"result": {"x'))
    with pytest.raises(mo.InputError, match="damaged"):
        mo.load_workflow("damaged")


def test_job_reports_progress_unless_disabled(parent, monkeypatch, capsys):
    monkeypatch.setattr("monro.progress.INITIAL_DELAY_SECONDS", 0)
    mo.bootstrap(parent, 3, workers=1, progress=False)
    assert capsys.readouterr() == ("", "")
    mo.bootstrap(parent, 3, workers=1)
    assert "bootstrap: 1 of 3 done" in capsys.readouterr().err


def read_entries(path):
    """Return the lines of a journal without the fields that format 2 changed."""
    entries = map(json.loads, path.read_text().splitlines())
    return [{key: entry[key] for key in entry if key not in ("checksum", "format_version")} for entry in entries]


@pytest.mark.parametrize("name", ["bootstrap", "comparison", "covariates", "multistart", "power", "profile"])
def test_saved_result_has_the_stored_names_of_format_1(name, tmp_path):
    path = SAMPLE_DIRECTORY / f"{name}_version_1.jsonl"
    mo.load_workflow(path).save("copy")
    (header, entry), (expected_header, *_, expected_entry) = read_entries(tmp_path / "copy"), read_entries(path)
    assert header == expected_header | {"job": ""}
    assert json.dumps(entry) == json.dumps(expected_entry)


@pytest.mark.parametrize(
    ("name", "workflow", "options"),
    [
        ("bootstrap", mo.bootstrap, {"replicates": 4, "stratify": "SEX"}),
        ("covariates", mo.covariate_search, {"parameters": "b0", "covariates": ["WT", "SEX"]}),
        ("multistart", mo.multistart, {"starts": 3}),
        ("power", mo.power, {"test": "b1", "replicates": 3}),
        ("profile", mo.profile, {"parameters": ["a", "sd(b0)"]}),
    ],
)
def test_unfinished_job_of_format_1_resumes_and_keeps_its_finished_tasks(name, workflow, options, tmp_path):
    """The first release wrote these files, and was interrupted after two tasks."""
    fit_path, stored_path = (
        SAMPLE_DIRECTORY / "parent_version_1.fit",
        SAMPLE_DIRECTORY / f"{name}_unfinished_version_1.jsonl",
    )
    (tmp_path / "resumed").write_bytes(stored_path.read_bytes())
    new_executor, resumed_executor = CountingExecutor(), CountingExecutor()
    workflow(fit_path, **options, executor=new_executor, save="new")
    result = workflow(fit_path, **options, executor=resumed_executor, save="resumed")

    header, *stored_tasks = read_entries(stored_path)
    new_header, *new_tasks, _ = read_entries(tmp_path / "new")
    assert new_header == header
    assert [entry["task"] for entry in new_tasks[:2]] == [entry["task"] for entry in stored_tasks]
    assert resumed_executor.task_count == new_executor.task_count - 2
    assert (tmp_path / "resumed").read_bytes().startswith(stored_path.read_bytes())
    assert is_same_result(mo.load_workflow("resumed"), result)
    assert result.sound
