"""Fits of the reference cases over ten seeds, against their exact maxima or nlmixr2's estimates."""

import argparse
import json

import numpy as np
from peer import REFERENCE_DIRECTORY, get_case_paths
from timing import print_table

import monro as mo

PK_CASES = ["theophylline", "phenobarbital", "warfarin_pk", "oral_2cpt", "oral_1cpt_mm"]
EXACT_CASES = [*PK_CASES, "sleepstudy", "orange", "toenail", "epilepsy", "kidney"]
PEER_CASES = ["warfarin_pkpd", "warfarin_pkpd_lag", "mavoglurant", "nimotuzumab"]


def load_case(name: str) -> tuple[mo.Model, mo.Dataset, dict]:
    model, data = get_case_paths(name)
    return mo.load_model(model), mo.read(data), json.loads((REFERENCE_DIRECTORY / f"cases/{name}.json").read_text())


def format_arrival_count(fits: list[mo.Fit]) -> str:
    return f"{sum(fit.arrived for fit in fits)} of {len(fits)}"


def compare_with_exact(name: str, method: str, distant_start: bool) -> list:
    model, data, case = load_case(name)
    fits = []
    for seed in range(1, 11):
        # Seed 1 starts all parameters low, seed 2 all high, and the others choose at random.
        signs = np.random.default_rng(seed).choice([-1.0, 1.0], len(model.parameters)) if seed > 2 else (-1.0) ** seed
        factors = np.broadcast_to(4 ** (signs * distant_start), len(model.parameters))
        start = {
            parameter.name: parameter.start * factor
            for parameter, factor in zip(model.parameters, factors, strict=True)
        }
        try:
            fits.append(mo.fit(model, data, start=start, method=method, check_exact=False, seed=seed, progress=False))
        except mo.ModelError:
            return [name, "refused", "", "", ""]
    exact = case["exact"]["estimates"]
    exact_values, exact_ses = np.array([(estimate["value"], estimate["se"]) for estimate in exact.values()]).T
    estimates = np.array([[(fit.estimates[key].value, fit.estimates[key].se) for key in exact] for fit in fits])
    deviance_errors = [abs(fit.minus_2_log_likelihood - case["exact"]["minus_2_log_likelihood"]) for fit in fits]
    max_errors = (
        np.abs((estimates[..., 0] - exact_values) / exact_ses).max(),
        np.abs(estimates[..., 1] / exact_ses - 1).max(),
    )
    return [
        name,
        format_arrival_count(fits),
        f"{max_errors[0]:.2f}",
        f"{max_errors[1]:.1%}",
        f"{max(deviance_errors):.2f}",
    ]


def compare_with_peer(name: str, method: str) -> list:
    model, data, case = load_case(name)
    fits = [mo.fit(model, data, method=method, check_exact=False, seed=seed, progress=False) for seed in range(1, 6)]
    deviances = [fit.minus_2_log_likelihood for fit in fits]
    peer_evaluations = [
        mo.evaluate(model, data, at=peer["estimates"], method=method, check_exact=False) for peer in case["peers"]
    ]
    peer_deviances = ", ".join(
        f"{evaluation.minus_2_log_likelihood:.2f} ± {evaluation.minus_2_log_likelihood_error:.2f}"
        for evaluation in peer_evaluations
    )
    boundary = ", ".join(sorted({name for fit in fits for name in fit.boundary}))
    return [name, format_arrival_count(fits), f"{min(deviances):.2f} to {max(deviances):.2f}", peer_deviances, boundary]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="auto", help="With an approximate method, the errors include its bias.")
    method = parser.parse_args().method
    header = ["Case", "Arrived", "Worst estimate, SE", "Worst standard error", "Worst -2LL"]
    print_table(header, (compare_with_exact(name, method, distant_start=False) for name in EXACT_CASES))
    print_table(
        ["Four times off", *header[1:]], (compare_with_exact(name, method, distant_start=True) for name in PK_CASES)
    )
    print_table(
        ["Case", "Arrived", "-2LL over 5 seeds", "At nlmixr2's estimates", "Boundary"],
        (compare_with_peer(name, method) for name in PEER_CASES),
    )
