# Writes ols.json:  Rscript ols.R
# The data are from R's datasets package: mtcars (Henderson and Velleman, 1981) and airquality
# (New York State Department of Conservation and the National Weather Service, 1973).
library(car)
library(jsonlite)

# Returns the data and the lm() results of one case. `restrictions` are tested jointly, and
# `weights` is the name of a column of `data`.
compute_case <- function(formula, data, restrictions, weights = NULL) {
  data$w <- if (is.null(weights)) 1 else data[[weights]]
  fit <- lm(as.formula(formula), data, weights = w, na.action = na.exclude)
  fit_summary <- summary(fit)
  new_data <- data[1:4, ]
  list(
    formula = gsub("^", "**", formula, fixed = TRUE), weights = weights,
    data = as.list(data[unique(c(all.vars(as.formula(formula)), weights))]),
    params = unname(coef(fit)), bse = unname(fit_summary$coefficients[, 2]),
    tvalues = unname(fit_summary$coefficients[, 3]),
    pvalues = unname(fit_summary$coefficients[, 4]),
    conf_int = unname(confint(fit, level = 0.9)), cov_params = unname(vcov(fit)),
    sigma = fit_summary$sigma, rsquared = fit_summary$r.squared,
    rsquared_adj = fit_summary$adj.r.squared,
    fvalue = unname(fit_summary$fstatistic[1]), llf = as.numeric(logLik(fit)), nobs = nobs(fit),
    resid = unname(resid(fit)), fittedvalues = unname(fitted(fit)),
    mean_int = unname(predict(fit, new_data, interval = "confidence")),
    pred_int = unname(predict(fit, new_data, interval = "prediction", weights = new_data$w)),
    joint = paste(restrictions, collapse = ", "),
    joint_test = unlist(linearHypothesis(fit, restrictions)[2, c("F", "Pr(>F)")], use.names = FALSE)
  )
}

write_json(
  list(
    plain = compute_case("mpg ~ wt + hp + qsec", mtcars, c("wt = -4", "hp + 2*qsec = 1")),
    weighted = compute_case("mpg ~ wt + hp", mtcars, c("wt = -3", "hp = 0"), "disp"),
    no_intercept = compute_case("mpg ~ wt + qsec - 1", mtcars, c("wt = -4", "qsec = 2")),
    transformed = compute_case("log(mpg) ~ wt*hp + I(wt^2)", mtcars, c("wt:hp = 0", "hp = 0")),
    missing = compute_case("Ozone ~ Wind + Temp", airquality, c("Wind = -3", "Temp = 2"))
  ),
  "ols.json", digits = NA, auto_unbox = TRUE, na = "null", null = "null"
)
