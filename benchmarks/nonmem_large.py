"""Large control streams in the style of published models, on simulated data: the verdict and time of `monro run`.

The streams in streams/ have the true values. Each fit starts from THETAs that are about 25% off, in a new process on
one thread with an empty cache. Its objective must be below that at the true values, which `--evaluate` gives.
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from nonmem_runs import run_command
from scipy.linalg import expm
from timing import print_table

import monro as mo

STREAM_DIRECTORY = Path(__file__).parent / "streams"
START_LOG_SD, MAX_CPU_SECONDS = 0.25, 240
Rows = Iterator[dict[str, float]]


def generate_pbpk(random: np.random.Generator, index: int) -> Rows:
    subject, amount = {"WT": round(random.uniform(50, 100)), "SEX": index % 2}, (50, 200, 600)[index % 3]
    yield subject | {"TIME": 0, "AMT": amount, "RATE": 2 * amount, "CMT": 2, "EVID": 1}
    yield subject | {"TIME": 48, "AMT": amount, "CMT": 1, "EVID": 1}
    for time in (0.25, 0.6, 1, 2, 4, 8, 12, 24, 47, 48.5, 49, 50, 52, 56, 72):
        yield subject | {"TIME": time, "CMT": 2}


def generate_tmdd(random: np.random.Generator, index: int) -> Rows:
    subject = {"WT": round(random.uniform(50, 100))}
    for time in (0, 28, 56):
        yield subject | {"TIME": time, "AMT": (100, 300, 1000, 3000)[index % 4], "CMT": 1 + (index % 3 == 0), "EVID": 1}
    for time in (0.1, 1, 3, 7, 14, 27.9, 35, 55.9, 63, 84, 112):
        yield from (subject | {"TIME": time, "TYPE": kind, "CMT": 2} for kind in (1, 2, 3))


def generate_glucose(random: np.random.Generator, index: int) -> Rows:
    subject = {"BW": round(random.uniform(55, 100))}
    for time, amount, compartment in ((0, 20000, 1), (0, 2000, 8), (0, 1, 7), (300, 75000, 10)):
        yield subject | {"TIME": time, "AMT": amount, "CMT": compartment, "EVID": 1}
    for time in (2, 4, 6, 10, 15, 20, 30, 45, 60, 90, 120, 180, 240, 315, 330, 360, 390, 420, 480, 540):
        yield from (subject | {"TIME": time, "FLAG": flag, "CMT": 1} for flag in (1, 2, 3)[: 2 + (time < 300)])


def generate_neutrophils(random: np.random.Generator, index: int) -> Rows:
    values = np.round([36, 8, 1.3] * np.exp(random.normal(0, 0.25, 3)), 2)
    for cycle in range(random.integers(2, 7)):
        items = dict(zip(("CLI", "V1I", "AAG"), values, strict=True)) | {"OCC": cycle + 1}
        yield items | {"TIME": 504 * cycle, "CMT": 8}
        yield items | {"TIME": 504 * cycle, "AMT": 170, "RATE": 170, "CMT": 1, "EVID": 1}
        yield from (items | {"TIME": 504 * cycle + 24 * (day + random.integers(3)), "CMT": 8} for day in (6, 10, 14))


def generate_metabolite(random: np.random.Generator, index: int) -> Rows:
    subject = {"WT": round(random.uniform(40, 80)), "AGE": random.integers(18, 65), "HIV": index % 2}
    for occasion in range(5):
        items, start = subject | {"OCC": occasion + 1}, 168 * occasion
        yield items | {"TIME": start, "AMT": 200, "II": 24, "ADDL": 6, "CMT": 1, "EVID": 1, "L2": 100}
        for group, time in enumerate((0.5, 1, 2, 4, 8, 23) if occasion in (0, 4) else (1, 3, 23)):
            yield from (items | {"TIME": start + 144 + time, "CMT": x, "L2": group + 1} for x in (2, 4))


def generate_autoinduction(random: np.random.Generator, index: int) -> Rows:
    subject = {"FFM": round(random.uniform(35, 65))}
    for day in range(14):
        items = subject | {"OCC": 1 + (day > 0) + (day > 6)}
        yield items | {"TIME": 24 * day, "AMT": (600, 1200, 1800)[index % 3], "EVID": 1}
        if day in (0, 6, 13):
            yield from (items | {"TIME": 24 * day + time} for time in (0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 23.9))


def generate_items(random: np.random.Generator, index: int) -> Rows:
    for time in (0, 1, 3, 6, 12, 18, 24):
        yield from ({"TIME": time, "ITEM": item + 1, "TRT": index % 2} for item in range(14))


def generate_survival(random: np.random.Generator, index: int) -> Rows:
    growth, decay = np.round([0.012, 0.03] * np.exp(random.normal(0, 0.4, 2)), 4)
    subject = {"ECOG": index % 2, "AGE": random.integers(40, 80), "KG": growth, "KD": decay}
    times = np.arange(0.05, 120, 0.1)
    log_risks = 0.6 * (growth * times + decay * np.expm1(-0.03 * times) / 0.03)
    log_risks += 0.5 * subject["ECOG"] + 0.02 * (subject["AGE"] - 60)
    cumulative = np.cumsum(0.1 * 0.012 * 1.4 * (0.012 * times) ** 0.4 * np.exp(log_risks))
    death = np.interp(random.exponential(), cumulative, times + 0.05, right=np.inf)
    dropout = random.exponential() ** (1 / 0.8) / 0.005
    end = min(death, 8 * np.ceil(dropout / 8), 120)
    yield from (subject | {"TIME": time, "EVID": 2} for time in np.arange(0, end, 8))
    yield subject | {"TIME": end, "FLAG": 1, "DV": death == end}
    yield subject | {"TIME": end, "FLAG": 2, "DV": dropout < end}


def generate_repeated_events(random: np.random.Generator, index: int) -> Rows:
    subject, amount = {"CLI": round(5 * np.exp(random.normal(0, 0.3)), 2)}, (0, 50, 200)[index % 3]
    yield subject | ({"TIME": 0, "AMT": amount, "II": 24, "ADDL": 27, "EVID": 1} if amount else {"TIME": 0, "EVID": 2})
    times, rates = np.arange(0.05, 672, 0.1), np.array([1, subject["CLI"] / 100, 0.1001])
    response = sum(np.exp(-x * times) / np.prod(rates[rates != x] - x) for x in rates) * amount * 0.1 / 100
    effect = sum(np.pad(response, (240 * day, 0))[: len(times)] for day in range(28))
    hazards = 0.01 * np.exp(random.normal(0, 0.5**0.5) - 0.5 * times / 1000) * 0.8 / (0.8 + effect)
    yield from (subject | {"TIME": time, "DV": 1} for time in times[random.random(len(times)) < 0.1 * hazards])
    yield subject | {"TIME": 672}


def generate_counts(random: np.random.Generator, index: int) -> Rows:
    dose, count, etas = (0, 50, 150, 600)[index % 4], 0, random.normal(0, np.sqrt([0.7, 0.5, 0.2, 0.05]))
    effect = -0.3 - 1.5 * dose / (100 + dose) + etas[2] if random.random() < 0.6 else 0.1 + etas[3]
    for day in range(1, 85):
        mean, size = (
            0.8 * np.exp(etas[0] + effect * (day > 28)) * (1 + 0.5 * count / (2 + count)),
            np.exp(-etas[1]) / 0.3,
        )
        count = random.negative_binomial(size, size / (size + mean)) * (random.random() > 0.05)
        yield {"TIME": day, "DV": count, "DOSE": dose}


def generate_markov(random: np.random.Generator, index: int) -> Rows:
    subject, grade = {"AUC": round((0, 20, 80)[index % 3] * random.uniform(0.6, 1.5))}, 0
    up, down = np.exp(random.normal(0, np.sqrt([0.4, 0.2])))
    for week in range(24):
        yield subject | {"TIME": week, "AMT": 1, "CMT": grade + 1, "EVID": 4 if week else 1}
        factor = 1 + 4 * subject["AUC"] / (30 + subject["AUC"]) * np.exp(-0.05 * (week + 0.5))
        rates = up * factor * np.diag([0.1, 0.08, 0.05], 1) + down * np.diag([0.3, 0.4, 0.5], -1)
        grade = random.choice(4, p=expm(rates - np.diag(rates.sum(axis=1)))[grade])
        yield subject | {"TIME": week + 1, "DV": grade}


def generate_tumour(random: np.random.Generator, index: int) -> Rows:
    subject = {"CLI": round(35 * np.exp(random.normal(0, 0.3)), 1)}
    for week in range(0, 55, 2):
        items = subject | {"TIME": week, "DOSE": 50 * (index % 5 > 0) * (week % 6 > 0)}
        flags = (1, 2) * (week < 20 and week % 6 != 2) + (3,) * (week % 6 == 0) + (4,) * (week % 6 == 0 < week)
        yield from (items | {"FLAG": flag} for flag in flags)
        yield from [items | {"EVID": 2}] * (not flags)


# The rows of one subject; the number of subjects; and whether the stream simulates DV.
STUDIES = {
    "pbpk": (generate_pbpk, 60, True),
    "tmdd": (generate_tmdd, 80, True),
    "glucose": (generate_glucose, 60, True),
    "neutrophils": (generate_neutrophils, 200, True),
    "metabolite": (generate_metabolite, 120, True),
    "autoinduction": (generate_autoinduction, 80, True),
    "items": (generate_items, 400, True),
    "survival": (generate_survival, 1000, False),
    "repeated_events": (generate_repeated_events, 400, False),
    "counts": (generate_counts, 400, False),
    "markov": (generate_markov, 300, False),
    "tumour": (generate_tumour, 250, True),
}


def simulate_observations(text: str, data: pd.DataFrame, directory: Path) -> pd.DataFrame:
    """Return `data` with the stream's simulated DV, censored at any LLOQ and cut after any dropout."""
    # Without EPS and NOPREDICTION, NM-TRAN infers single-subject data, and draws the ETAs anew on each record.
    records = f"$SIMULATION (1) (2 UNIFORM) ONLYSIMULATION{' NOPREDICTION' * ('$SIGMA' not in text)}\n"
    records += "$TABLE DV NOAPPEND NOHEADER NOPRINT FILE=simulated\n"
    (path := directory / "simulation.mod").write_text(text[: text.index("$EST")] + records)
    mo.run_control_stream(path, threads=1)
    data = data.assign(DV=np.loadtxt(directory / "simulated") * (data.EVID == 0 if "EVID" in data else 1))
    if limit := re.search(r"LLOQ=LOG\((.*)\)", text):
        data["BLQ"] = 1 * (np.log(float(limit[1])) > data.DV)
    if "PDROP" in text:
        is_dropout = (data.FLAG == 4) & (data.DV == 1)
        data = data[is_dropout.groupby(data.ID).cumsum() == is_dropout]
    return data


def perturb_thetas(text: str, random: np.random.Generator) -> str:
    """Multiply each estimated THETA by a random factor, within its bounds."""

    def perturb_theta(match: re.Match[str]) -> str:
        if "FIX" in match[0]:
            return match[0]
        numbers = [float(x) for x in match[0].strip("()").split(",")]
        index, upper = min(len(numbers) - 1, 1), numbers[2] if len(numbers) == 3 else np.inf
        numbers[index] = min(numbers[index] * np.exp(random.normal(0, START_LOG_SD)), (numbers[index] + upper) / 2)
        return f"({','.join(f'{x:.3g}' for x in numbers)})"

    return re.sub(r"(?<=\$THETA)[^$]*", lambda x: re.sub(r"\(.*?\)|[-\d.]+( FIX)?", perturb_theta, x[0]), text)


def write_study(name: str, directory: Path) -> None:
    """Write the data, and the stream with the true values and with other initial values."""
    generate_rows, subject_count, is_simulated = STUDIES[name]
    text, random = (STREAM_DIRECTORY / f"{name}.mod").read_text(), np.random.default_rng(1)
    rows = [row | {"ID": index + 1} for index in range(subject_count) for row in generate_rows(random, index)]
    labels = re.findall(r"\$INPUT (.*)", text)[0].split()
    data = pd.DataFrame(rows).reindex(columns=labels).astype(float).fillna(0).sort_values(["ID", "TIME"], kind="stable")
    if "MDV" in data:
        data["MDV"] = data.EVID
    directory.mkdir(parents=True, exist_ok=True)
    data.to_csv(directory / f"{name}.csv", index=False, float_format="%.6g")
    if is_simulated:
        simulate_observations(text, data, directory).to_csv(directory / f"{name}.csv", index=False, float_format="%.6g")
    (directory / "true.mod").write_text(text)
    (directory / "run.mod").write_text(perturb_thetas(text, random))


def measure_study(name: str, directory: Path) -> list[object]:
    if not (directory / "run.mod").exists():
        write_study(name, directory)
    with tempfile.TemporaryDirectory() as cache:
        at_truth = run_command([directory / "true.mod", "--evaluate"], Path(cache) / "evaluation")
        result = run_command([directory / "run.mod"], Path(cache) / "fit", MAX_CPU_SECONDS)
    if error := at_truth.get("error") or result.get("error"):
        return [name, "", "", "", error, "", at_truth["cpu_seconds"], result["cpu_seconds"]]
    sizes = len(result["theta"]), len(result["omega"]), result["observations"]
    change = f"{result['objective'] - at_truth['objective']:+.1f}"
    return [name, *sizes, result["verdict"], change, at_truth["cpu_seconds"], result["cpu_seconds"]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(STUDIES))
    parser.add_argument("--directory", type=Path, help="Keep the data and results here, and reuse earlier data.")
    arguments = parser.parse_args()
    header = ["Stream", "THETAs", "ETAs", "Observations", "Verdict", "Objective less that at the truth"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = arguments.directory or Path(temporary_directory)
        print_table([*header, "Evaluation, CPU s", "Fit, CPU s"], (measure_study(x, root / x) for x in arguments.names))
