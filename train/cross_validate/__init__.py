"""`train cross-validate`: all folds, their pooled scores, and the clean-up of masks."""
