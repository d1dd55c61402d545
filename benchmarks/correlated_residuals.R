# Fits two of nlme's data sets with corCAR1 by maximum likelihood, for correlated_residuals.py. Prints JSON.
library(nlme)
describe <- function(fit, id, time, dv, extra = NULL) list(
  data = data.frame(ID = as.character(id), TIME = time, DV = dv),
  deviance = -2 * as.numeric(logLik(fit)),
  values = unname(c(
    fixef(fit), fit$sigma, -1 / log(coef(fit$modelStruct$corStruct, unconstrained = FALSE)), extra,
    sqrt(diag(getVarCov(fit)))
  ))
)
ovary <- lme(
  follicles ~ sin(2 * pi * Time) + cos(2 * pi * Time), Ovary, list(Mare = pdDiag(~ sin(2 * pi * Time))),
  correlation = corCAR1(form = ~ Time | Mare), method = "ML"
)
weights <- lme(
  weight ~ Time, BodyWeight, list(Rat = pdDiag(~Time)),
  correlation = corCAR1(form = ~ Time | Rat), weights = varExp(form = ~Time), method = "ML"
)
cat(jsonlite::toJSON(list(
  Ovary = describe(ovary, Ovary$Mare, Ovary$Time, Ovary$follicles),
  BodyWeight = describe(
    weights, BodyWeight$Rat, BodyWeight$Time, BodyWeight$weight, coef(weights$modelStruct$varStruct)
  )
), digits = NA, auto_unbox = TRUE))
