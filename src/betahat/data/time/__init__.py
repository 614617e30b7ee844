"""Conversion of a time column to period numbers.

`values` decodes the column. `options` parses `freq=`, and `inference` infers a frequency if it is
None. Each class in `frequency` maps times to periods. `arguments` and `streaming` build the
`TimeIndex` (see `betahat.data.time.time_index`) of in-memory and streamed data.
For moving windows, `durations` parses `window=`, `calendar_windows` finds the bounds of windows in
months, and `period_ends` selects the rows of `at=`.
"""
