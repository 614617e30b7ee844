"""The result types, and the statistics that follow from a Solution or from batch records."""
