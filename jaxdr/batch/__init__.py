"""Run a function over repeats or replicates: chunks, devices and progress."""
