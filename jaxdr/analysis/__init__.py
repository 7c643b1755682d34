"""The three entries that take a data frame, and the fits that they return."""
