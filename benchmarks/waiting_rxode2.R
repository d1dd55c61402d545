# Prints the CPU seconds that rxode2 takes for the job "subjects" of waiting_simulation.py, after compiling.
suppressMessages(library(rxode2))
data.table::setDTthreads(1)
setRxThreads(1)
two_compartments <- rxode2({
  ka <- exp(eta_ka)
  cl <- 4 * exp(eta_cl)
  v <- 70 * exp(eta_v)
  q <- 4
  vp <- 50
  conc <- linCmt()
  dv <- conc + 0.1 * conc * noise
})
sample_times <- c(0.25, 0.5, 1, 2, 4, 8, 12, 23.9, 47.9, 95.9, 144.5, 145, 146, 148, 152, 156, 168, 192, 216, 240)
regimen <- et(et(amt = 20000, ii = 24, addl = 6), time = sample_times)
simulate_subjects <- function(count) {
  rxSolve(
    two_compartments, regimen, nSub = count, returnType = "data.frame",
    omega = lotri(eta_ka ~ 0.09, eta_cl ~ 0.09, eta_v ~ 0.09), sigma = lotri(noise ~ 1)
  )
}
invisible(simulate_subjects(10))
timing <- system.time(rows <- simulate_subjects(100000))
stopifnot(nrow(rows) == 100000 * length(sample_times))
cat(timing[["user.self"]] + timing[["sys.self"]], "\n")
