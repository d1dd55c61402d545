# One fit by an R package, timed with its standard errors. specialists.py calls it.
# Usage: Rscript specialists.R DATA.csv METHOD REPEAT_COUNT [FORMULA FAMILY]
# METHOD is lme4:NODE_COUNT or glmmTMB, with a formula; or nlme:orange, nlmixr2:theophylline or nlmixr2:phenobarbital.
arguments <- commandArgs(TRUE)
method <- strsplit(arguments[2], ":")[[1]]
suppressMessages(library(method[1], character.only = TRUE))
rows <- read.csv(arguments[1], na.strings = ".")
get_cpu_seconds <- function() sum(proc.time()[c("user.self", "sys.self")])

fit_regression <- function() {
  formula <- as.formula(arguments[4])
  fit <- switch(method[1],
    glmmTMB = glmmTMB(formula, rows, family = get(arguments[5])),
    lme4 = glmer(formula, rows, family = get(arguments[5]), nAGQ = as.integer(method[2])))
  select_part <- function(value) if (method[1] == "glmmTMB") value$cond else value
  list(
    deviance = -2 * as.numeric(logLik(fit)),
    values = unname(c(select_part(fixef(fit)), attr(select_part(VarCorr(fit))$ID, "stddev"))),
    errors = unname(sqrt(diag(as.matrix(select_part(vcov(fit)))))))
}

fit_orange <- function() {
  fit <- nlme(DV ~ SSlogis(TIME, asym, xmid, scal), rows, fixed = asym + xmid + scal ~ 1, random = asym ~ 1 | ID,
              start = c(asym = 200, xmid = 725, scal = 350))
  list(deviance = -2 * as.numeric(logLik(fit)), errors = unname(sqrt(diag(vcov(fit)))))
}

# The models and starting values of monro's examples.
theophylline <- function() {
  ini({
    log_ka <- log(1.5); log_cl <- log(2.7); log_v <- log(31); a <- 0.7
    eta_ka ~ 0.6; eta_cl ~ 0.3; eta_v ~ 0.1
  })
  model({
    ka <- exp(log_ka + eta_ka); cl <- exp(log_cl + eta_cl); v <- exp(log_v + eta_v)
    linCmt() ~ add(a)
  })
}
phenobarbital <- function() {
  ini({
    log_cl <- log(0.005); log_v <- 0; beta_cl <- 0.75; beta_v <- 1; b <- 0.1
    eta_cl + eta_v ~ c(0.1, 0.01, 0.1)
  })
  model({
    cl <- exp(log_cl + beta_cl * LOG_WT + eta_cl); v <- exp(log_v + beta_v * LOG_WT + eta_v)
    linCmt() ~ prop(b)
  })
}

fit_focei <- function() {
  rxode2::setRxThreads(1)
  rows$LOG_WT <- log(rows$WT)
  # Only the optimiser and the covariance step are timed: not compilation, and not the tables.
  clock <- new.env()
  trace("foceiFitCpp_", where = asNamespace("nlmixr2est"), print = FALSE,
        tracer = function() clock$start <- get_cpu_seconds(),
        exit = function() clock$seconds <- sum(clock$seconds, get_cpu_seconds() - clock$start))
  fit <- nlmixr2(get(method[2]), rows, est = "focei", control = foceiControl(print = 0, calcTables = FALSE))
  list(deviance = -2 * as.numeric(logLik(fit)), seconds = clock$seconds)
}

fit_model <- switch(method[1], nlme = fit_orange, nlmixr2 = fit_focei, fit_regression)
durations <- numeric()
for (index in seq_len(as.integer(arguments[3]))) {
  start <- get_cpu_seconds()
  result <- fit_model()
  durations[index] <- if (is.null(result$seconds)) get_cpu_seconds() - start else result$seconds
}
result$seconds <- median(durations)
cat("\n", jsonlite::toJSON(result, auto_unbox = TRUE, digits = 10), "\n", sep = "")
