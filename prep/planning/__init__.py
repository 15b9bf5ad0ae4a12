"""The surveys of a cohort become its plan: spacing, normalisation, labels and network."""
