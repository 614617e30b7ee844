"""Residualize returns on size and value, with one regression per date. Requires Polars."""

import numpy as np
import polars as pl

import betahat as bh

rng = np.random.default_rng(0)
dates = np.arange("2024-01-01", "2024-07-01", dtype="datetime64[D]")
size, value, noise = rng.normal(size=(3, 500 * len(dates)))
panel = pl.DataFrame(
    {
        "stock": np.repeat(np.arange(500), len(dates)),
        "date": np.tile(dates, 500),
        "size": size,
        "value": value,
        "ret": 0.002 * value - 0.001 * size + 0.02 * noise,
    }
)

fits = bh.ols_by("ret ~ size + value", panel, by="date")
print(panel.with_columns(residual=fits.resid).head())
print(fits.to_frame().head())
print(fits["2024-03-01"].summary())
