"""Estimate month-end rolling market betas on an unbalanced daily panel. Requires pandas."""

import numpy as np
import pandas as pd

import betahat as bh

rng = np.random.default_rng(0)
days = pd.bdate_range("2020-01-01", "2023-12-31")
market = pd.Series(rng.normal(0, 0.01, len(days)), days)


def simulate_stock(stock):
    """Return daily data with random listing and delisting dates, and 2% missing returns."""
    dates = days[rng.integers(300) : len(days) - rng.integers(300)]
    returns = rng.uniform(0.5, 1.5) * market[dates] + rng.normal(0, 0.02, len(dates))
    returns[rng.random(len(dates)) < 0.02] = np.nan
    return pd.DataFrame({"stock": stock, "date": dates, "ret": returns, "mkt": market[dates]})


panel = pd.concat([simulate_stock(f"S{index:03}") for index in range(200)], ignore_index=True)

fits = bh.rolling("ret ~ mkt", panel, window=252, min_nobs=120, by="stock", time="date", at="M")
print(fits)

# to_frame() preserves the index of `panel`, so the join aligns on that index.
betas = fits.to_frame()[["mkt", "mkt_se"]].rename(columns={"mkt": "beta", "mkt_se": "beta_se"})
panel = panel.join(betas)
print(panel.dropna().head())
