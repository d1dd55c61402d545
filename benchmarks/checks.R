# Usage: Rscript checks.R DATA.csv REPLICATES ka cl v q vp b sd(ka) sd(cl) sd(v) sd(q) sd(vp)
# Prints vpcSim's seconds, once it has compiled. The fit is one SAEM iteration from the given values.
arguments <- commandArgs(TRUE)
x <- as.numeric(arguments[-(1:2)])
suppressMessages(library(nlmixr2))
rxode2::setRxThreads(1)
data.table::setDTthreads(1)
data <- read.csv(arguments[1], na.strings = ".")
data <- data[setdiff(names(data), c("DOSE", "SD"))]
model <- eval(bquote(function() {
  ini({
    tka <- .(log(x[1])); tcl <- .(log(x[2])); tv <- .(log(x[3])); tq <- .(log(x[4])); tvp <- .(log(x[5]))
    b <- .(x[6])
    eka ~ .(x[7]^2); ecl ~ .(x[8]^2); ev ~ .(x[9]^2); eq ~ .(x[10]^2); evp ~ .(x[11]^2)
  })
  model({
    ka <- exp(tka + eka); cl <- exp(tcl + ecl); v <- exp(tv + ev); q <- exp(tq + eq); vp <- exp(tvp + evp)
    linCmt() ~ prop(b)
  })
}))
control <- saemControl(nBurn = 1, nEm = 1, covMethod = "fim", print = 0, calcTables = FALSE)
fit <- suppressMessages(nlmixr2(model, data, est = "saem", control = control))
invisible(vpcSim(fit, n = 2))
seconds <- system.time(vpcSim(fit, n = as.integer(arguments[2])))[["elapsed"]]
cat("\nseconds", seconds, "\n")
