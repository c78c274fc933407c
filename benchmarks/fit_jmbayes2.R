# Fit a benchmark cohort with JMbayes2's defaults: two chains on two cores, after the separate fits it needs.
#
# usage: Rscript fit_jmbayes2.R DATA OUT WARMUP DRAWS
# Writes draws.csv, sampling_seconds.txt and perhaps fit.rds to OUT.
# The baseline hazard's coefficients are left out.

args <- commandArgs(trailingOnly = TRUE)
if (length(args) != 4) stop("usage: Rscript fit_jmbayes2.R DATA OUT WARMUP DRAWS")
out <- args[2]
warmup <- as.integer(args[3])
draws <- as.integer(args[4])
suppressPackageStartupMessages(library(JMbayes2))

visits <- read.csv(file.path(args[1], "visits.csv"))
subjects <- read.csv(file.path(args[1], "subjects.csv"))
subjects <- subjects[order(subjects$id, subjects$stop), ]

scenario <- sub("-.*", "", basename(args[1]))
if ("y" %in% names(visits)) visits$y1 <- visits$y

# On the large cohorts, optim takes about half the time of lme's default optimiser.
control <- lmeControl(opt = "optim")
generalised <- function(response, family) {
  mixed_model(reformulate("time * trt", response), random = ~ time | id, data = visits, family = family)
}
markers <- list(switch(scenario,
  student_t = generalised("y", students.t(df = 4)),
  censored = generalised("cbind(y, y <= limit)", censored.normal()),
  bernoulli = generalised("y", binomial()),
  probit = , cloglog = generalised("y", binomial(scenario)),
  binomial = generalised("cbind(y, n - y)", binomial()),
  beta_binomial = generalised("cbind(y, n - y)", beta.binomial()),
  poisson = generalised("y", poisson()),
  negative_binomial = generalised("y", GLMMadaptive::negative.binomial()),
  beta = generalised("y", beta.fam()),
  lme(y1 ~ time * trt, random = ~ time | id, data = visits, control = control)
))
effects <- c("y1:Intercept", "y1:time")
if ("y3" %in% names(visits)) {
  markers[[2]] <- lme(y2 ~ time * trt, random = ~ time | id, data = visits, control = control)
  markers[[3]] <- mixed_model(y3 ~ time * trt, random = ~ 1 | id, data = visits, family = binomial())
  effects <- c(effects, "y2:Intercept", "y2:time", "y3:Intercept")
}

options <- list()
if (scenario == "competing") {
  subjects <- crisk_setup(subjects, statusVar = "status", censLevel = "censored", nameStrata = "cause")
  options$functional_forms <- ~ value(y1):cause
}
if (scenario == "slope") options$functional_forms <- ~ value(y1) + slope(y1)
if (scenario == "average") options$functional_forms <- ~ area(y1)
if (scenario == "recurrent") options$recurrent <- "calendar"
hazard <- switch(scenario,
  strata = coxph(Surv(stop, event) ~ trt + age + strata(sex), data = subjects),
  competing = coxph(Surv(stop, status2) ~ (trt + age):strata(cause), data = subjects),
  delayed_entry = coxph(Surv(start, stop, event) ~ trt + age, data = subjects),
  start_stop = coxph(Surv(start, stop, event) ~ trt + age + rescued, data = subjects),
  recurrent = coxph(Surv(start, stop, admitted) ~ trt, data = subjects),
  coxph(Surv(stop, event) ~ trt + age, data = subjects)
)
fit <- do.call(jm, c(list(hazard, markers, time_var = "time", data_Surv = subjects, n_chains = 2L, cores = 2L,
                          n_burnin = warmup, n_iter = warmup + draws), options))

pooled <- function(block, prefix = "") {
  if (is.null(fit$mcmc[[block]])) return(NULL)
  values <- as.matrix(fit$mcmc[[block]])
  colnames(values) <- paste0(prefix, colnames(values))
  values
}

# Report SDs and correlations, as the other programs do. D's lower triangle is stored by column.
pairs <- which(lower.tri(diag(length(effects)), diag = TRUE), arr.ind = TRUE)
diagonal <- pairs[, "row"] == pairs[, "col"]
first <- pairs[!diagonal, "col"]
second <- pairs[!diagonal, "row"]
covariance <- pooled("D")
sds <- sqrt(covariance[, diagonal])
correlations <- covariance[, !diagonal, drop = FALSE] / (sds[, first] * sds[, second])
colnames(sds) <- sprintf("sd(%s)", effects)
colnames(correlations) <- sprintf("cor(%s, %s)", effects[first], effects[second])

betas <- lapply(seq_along(markers), function(k) pooled(paste0("betas", k), sprintf("y%d ", k)))
table <- cbind(do.call(cbind, betas), pooled("sigmas"), sds, correlations, pooled("gammas"), pooled("alphas"))
print(round(cbind(mean = colMeans(table), sd = apply(table, 2, sd)), 3))

dir.create(out, recursive = TRUE, showWarnings = FALSE)
write.csv(cbind(chain = rep(0:1, each = draws), table), file.path(out, "draws.csv"), row.names = FALSE)
if (scenario == "gaussian") saveRDS(fit, file.path(out, "fit.rds"), compress = FALSE)
# running_time covers both warm-up and sampling, whose iterations are taken to cost the same.
seconds <- fit$running_time[["elapsed"]] * draws / (warmup + draws)
writeLines(format(seconds), file.path(out, "sampling_seconds.txt"))
