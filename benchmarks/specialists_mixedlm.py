"""One maximum-likelihood fit by mixedlm-rs, timed with its standard errors. specialists.py calls it.

Usage: python specialists_mixedlm.py DATA.csv REPEAT_COUNT FIXED_FORMULA RANDOM_FORMULA
"""

import json
import statistics
import sys
import time

import mixedlm_rs
import pandas as pd

if __name__ == "__main__":
    data_path, repeat_count, fixed_formula, random_formula = sys.argv[1:]
    rows, durations = pd.read_csv(data_path), []
    for _ in range(int(repeat_count)):
        start = time.process_time()
        fit = mixedlm_rs.mixedlm(fixed_formula, rows, groups="ID", re_formula=random_formula).fit(reml=False)
        errors = list(map(float, fit.bse_fe))
        durations.append(time.process_time() - start)
    print(json.dumps({"seconds": statistics.median(durations), "deviance": -2 * float(fit.llf), "errors": errors}))
