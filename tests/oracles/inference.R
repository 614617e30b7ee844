# Writes inference.json:  Rscript inference.R
# The data are from R's datasets package: Seatbelts (Harvey and Durbin, 1986), LifeCycleSavings
# (Belsley, Kuh and Welsch, 1980) and ChickWeight (Crowder and Hand, 1990).
library(car)
library(fixest)
library(jsonlite)
library(lmtest)
library(prais)
library(sandwich)

get_statistic_and_pvalue <- function(result) unname(c(result$statistic, result$p.value))

# Returns the covariance matrix and the Wald F of `fit` under each robust estimator.
compute_robust_inference <- function(fit) {
  covariances <- lapply(
    c(HC0 = "HC0", HC1 = "HC1", HC2 = "HC2", HC3 = "HC3"), \(type) vcovHC(fit, type)
  )
  covariances$NW3 <- NeweyWest(fit, lag = 3, prewhite = FALSE, adjust = TRUE)
  lapply(covariances, \(covariance) list(cov = unname(covariance), F = waldtest(fit, vcov = covariance)$F[2]))
}
compute_influence <- function(fit) {
  list(
    leverage = unname(hatvalues(fit)), studentized = unname(rstudent(fit)),
    cooks_distance = unname(cooks.distance(fit)), dffits = unname(dffits(fit))
  )
}

belts <- transform(as.data.frame(Seatbelts)[c("drivers", "kms", "PetrolPrice", "law")], t = 1:192)
belts_fit <- lm(drivers ~ kms + PetrolPrice + law, belts)
iterated_fit <- prais_winsten(drivers ~ kms + PetrolPrice + law, belts, index = "t", tol = 1e-14, max_iter = 500)
two_step_fit <- prais_winsten(drivers ~ kms + PetrolPrice + law, belts, index = "t", twostep = TRUE)
get_ar1_estimates <- \(fit) list(
  rho = tail(c(fit$rho), 1), params = unname(coef(fit)), bse = unname(summary(fit)$coefficients[, 2])
)

savings <- LifeCycleSavings
savings_fit <- lm(sr ~ pop15 + pop75 + ddpi, savings, weights = dpi)

chicks <- transform(as.data.frame(ChickWeight), Chick = as.integer(as.character(Chick)), Diet = as.integer(Diet))
chicks_fit <- lm(weight ~ Time + Diet, chicks)
# Returns the standard errors with Chick absorbed, clustered by `key` and weighted by `w`.
compute_absorbed_se <- \(key, w = NULL) unname(fixest::se(feols(weight ~ Time + I(Time^2) | Chick, chicks, cluster = key, weights = w)))
interaction_fit <- lm(weight ~ Time * factor(Diet), chicks)

write_json(
  list(
    belts = list(
      data = as.list(belts), errors = compute_robust_inference(belts_fit),
      rows = compute_influence(belts_fit), vif = unname(vif(belts_fit)),
      dw = unname(dwtest(belts_fit)$statistic),
      bg = get_statistic_and_pvalue(bgtest(belts_fit, 4)),
      bp = get_statistic_and_pvalue(bptest(belts_fit)),
      bp_fitted = get_statistic_and_pvalue(bptest(belts_fit, ~ fitted(belts_fit))),
      reset = get_statistic_and_pvalue(resettest(belts_fit)),
      white = get_statistic_and_pvalue(bptest(belts_fit, ~ (kms + PetrolPrice + law)^2 + I(kms^2) + I(PetrolPrice^2), data = belts)),
      iterate = get_ar1_estimates(iterated_fit), `two-step` = get_ar1_estimates(two_step_fit)
    ),
    savings = list(
      data = as.list(savings), errors = compute_robust_inference(savings_fit),
      rows = compute_influence(savings_fit),
      vif = unname(vif(savings_fit))
    ),
    chicks = list(
      data = as.list(chicks), one_way = unname(vcovCL(chicks_fit, ~Chick)),
      two_way = unname(vcovCL(chicks_fit, ~ Chick + Time)),
      nested = compute_absorbed_se(~Chick),
      nested_in_diet = compute_absorbed_se(~Diet), crossed = compute_absorbed_se(~Time),
      weighted = compute_absorbed_se(~Chick, ~Diet),
      by_term = Anova(interaction_fit, vcov. = vcovHC(interaction_fit, "HC3"))$F[1:3]
    )
  ),
  "inference.json", digits = NA, auto_unbox = TRUE
)
