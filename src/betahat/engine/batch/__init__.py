"""Many fits in one call: one for each group, response or window."""
