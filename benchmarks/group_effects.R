# Fits data sets with nested random effects by maximum likelihood, for group_effects.py. Prints JSON.
suppressMessages(library(lme4))
describe <- function(fit, data, terms, offset = 0) {
  sds <- as.data.frame(VarCorr(fit))
  list(
    data = data, deviance = -2 * as.numeric(logLik(fit)) + offset, errors = unname(sqrt(diag(as.matrix(vcov(fit))))),
    values = unname(c(fixef(fit), sds$sdcor[match(terms, sds$grp)]))
  )
}
pastes <- with(Pastes, data.frame(ID = as.integer(sample), SITE = as.integer(batch), DV = strength))
oats <- with(nlme::Oats, data.frame(ID = as.integer(Block:Variety), SITE = as.integer(Block), X = nitro, DV = yield))
wafers <- with(nlme::Oxide, data.frame(
  ID = as.integer(Lot:Wafer), SITE = as.integer(Lot), X = as.integer(Source) - 1, DV = Thickness
))
herds <- with(cbpp, data.frame(
  ID = seq_along(herd), SITE = as.integer(herd), X = as.integer(period), N = size, DV = incidence
))
terms <- c("Residual", "ID", "SITE")
# With quadrature, lme4's likelihood is relative to the saturated model's.
saturated <- with(herds, -2 * sum(dbinom(DV, N, DV / N, log = TRUE)))
cat(jsonlite::toJSON(list(
  Pastes = describe(lmer(DV ~ (1 | ID) + (1 | SITE), pastes, REML = FALSE), pastes, terms),
  Oats = describe(lmer(DV ~ X + (1 | ID) + (1 | SITE), oats, REML = FALSE), oats, terms),
  Oxide = describe(lmer(DV ~ X + (1 | ID) + (1 | SITE), wafers, REML = FALSE), wafers, terms),
  cbpp = describe(glmer(cbind(DV, N - DV) ~ X + (1 | SITE), herds, binomial, nAGQ = 25), herds, "SITE", saturated)
), digits = NA, auto_unbox = TRUE))
