"""Effects, analysis of variance, correlations and retransformation."""
