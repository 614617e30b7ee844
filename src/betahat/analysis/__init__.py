"""Post-estimation analysis: functions that take a Fit."""
