# Writes models.json:  Rscript models.R
# The data are from R's datasets package: npk (Yates, 1935), a randomized block design; mtcars
# (Henderson and Velleman, 1981); warpbreaks (Tippett, 1950); and LakeHuron (Brockwell and Davis).
library(car)
library(jsonlite)
library(splines)

# Returns the data and the lm() results of one case. `restricted` is a list of the betahat formula
# and the R formula of a nested model, for the F test. `...` is passed to lm().
compute_case <- function(betahat_formula, r_formula, data, restricted = NULL, ...) {
  fit <- lm(r_formula, data, ...)
  anova_table <- Anova(fit, type = 2)
  result <- list(
    formula = betahat_formula,
    data = lapply(data, function(v) if (is.factor(v)) as.character(v) else v),
    params = unname(coef(fit)), bse = unname(summary(fit)$coefficients[, 2]),
    df = anova_table$Df, sum_sq = anova_table$`Sum Sq`,
    F = anova_table$`F value`, pvalue = anova_table$`Pr(>F)`,
    pred_int = unname(predict(fit, data[c(2, 9, 20), ], interval = "prediction"))
  )
  if (!is.null(restricted)) {
    result$smaller <- restricted[[1]]
    result$compare <- unlist(anova(lm(restricted[[2]], data), fit)[2, c("F", "Pr(>F)")], use.names = FALSE)
  }
  result
}

cars <- mtcars[c("mpg", "wt", "hp", "cyl", "am")]
breaks <- transform(warpbreaks[-c(1, 2, 12, 40), ], tension = factor(as.character(tension)))
peas <- setNames(npk, c("block", "N", "P", "K", "crop"))
level <- as.numeric(LakeHuron)
lake <- data.frame(level, l1 = c(NA, head(level, -1)), l2 = c(NA, NA, head(level, -2)), t = seq_along(level))
ar2_fit <- lm(level ~ l1 + l2 + t, lake)
quadratic_fit <- lm(mpg ~ wt + I(wt^2), cars)

write_json(
  list(
    cases = list(
      blocks = compute_case(
        "crop ~ C(block) + C(N)*C(P) + C(K)", crop ~ block + N * P + K, peas,
        list("crop ~ C(block)", crop ~ block)
      ),
      unbalanced = compute_case(
        "log(breaks) ~ wool*tension", log(breaks) ~ wool * tension, breaks,
        list("log(breaks) ~ tension", log(breaks) ~ tension)
      ),
      reference = compute_case(
        "mpg ~ C(cyl, contr.treatment(8))*wt", mpg ~ factor(cyl, c(8, 4, 6)) * wt, cars
      ),
      sums = compute_case(
        "breaks ~ wool + C(tension, contr.sum)", breaks ~ wool + tension, breaks,
        contrasts = list(tension = "contr.sum")
      ),
      nested = compute_case("mpg ~ C(am)/wt", mpg ~ factor(am) / wt, cars),
      cells = compute_case("mpg ~ 0 + C(cyl) + C(am) + hp", mpg ~ 0 + factor(cyl) + factor(am) + hp, cars),
      poly = compute_case(
        "mpg ~ poly(wt, 3) + scale(hp)", mpg ~ poly(wt, 3) + scale(hp), cars, list("mpg ~ wt", mpg ~ wt)
      ),
      spline = compute_case("mpg ~ bs(wt, df=5) + center(hp)", mpg ~ bs(wt, df = 5) + scale(hp, scale = FALSE), cars)
    ),
    lake = list(level = level, params = unname(coef(ar2_fit)), bse = unname(sqrt(diag(vcov(ar2_fit))))),
    turning_point = unlist(
      deltaMethod(quadratic_fit, "-b1 / (2 * b2)", parameterNames = paste0("b", 0:2))[1:2], use.names = FALSE
    ),
    elasticity = unlist(
      deltaMethod(
        quadratic_fit, "(b1 + 2 * b2 * 3) * 3 / (b0 + b1 * 3 + b2 * 9)", parameterNames = paste0("b", 0:2)
      )[1:2], use.names = FALSE
    )
  ),
  "models.json", digits = NA, auto_unbox = TRUE, na = "null"
)
