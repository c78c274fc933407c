# Load the fit that fit_jmbayes2.R saved, and make one call, on one core.
#
# usage: Rscript after_jmbayes2.R DATA CALL

args <- commandArgs(trailingOnly = TRUE)
suppressPackageStartupMessages(library(JMbayes2))
fit <- readRDS(file.path(args[1], "jmbayes2", "fit.rds"))
subjects <- read.csv(file.path(args[1], "subjects.csv"))
visits <- merge(read.csv(file.path(args[1], "visits.csv"))[c("id", "time", "y")], subjects)
visits <- transform(visits[order(visits$id, visits$time), ], y1 = y)
known <- transform(visits[visits$time <= 3, ], stop = 3, event = 0)

invisible(switch(args[2],
  summary = print(summary(fit)),
  predict_risk = predict(fit, newdata = known, process = "event", times = 6, cores = 1L),
  predict_marker = predict(fit, newdata = known, times = 6, cores = 1L),
  evaluate = tvAUC(fit, newdata = visits, Tstart = 3, Dt = 3, cores = 1L)
))
