"""From a data frame to checked arrays, with every message about bad data."""
