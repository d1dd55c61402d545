# Fits theophylline with nlme and prints the summary, for waiting.py. Usage: Rscript waiting_nlme.R THEOPHYLLINE.csv
library(nlme)
rows <- read.csv(commandArgs(TRUE)[1])
rows$DOSE <- ave(rows$AMT, rows$ID, FUN = function(amounts) max(amounts, na.rm = TRUE))
concentration <- deriv(
  ~ DOSE * exp(ka) / (exp(v + ka) - exp(cl)) * (exp(-exp(cl - v) * TIME) - exp(-exp(ka) * TIME)),
  c("ka", "cl", "v"), function(DOSE, TIME, ka, cl, v) NULL
)
print(summary(nlme(
  DV ~ concentration(DOSE, TIME, ka, cl, v), rows[rows$EVID == 0, ],
  fixed = ka + cl + v ~ 1, random = list(ID = pdDiag(ka + cl + v ~ 1)), start = log(c(1.5, 2.7, 31))
)))
