"""Simple linear regression of house prices (in thousands of dollars) on floor area."""

import betahat as bh

houses = {
    "price": [245, 312, 279, 308, 199, 219, 405, 324, 319, 255],
    "sqft": [1400, 1600, 1700, 1875, 1100, 1550, 2350, 2450, 1425, 1700],
}

fit = bh.ols("price ~ sqft", houses)
print(fit.summary(), end="\n\n")
print(fit.test("sqft = 0.05", alternative="greater"), end="\n\n")
print(fit.prediction({"sqft": [2000]}))
