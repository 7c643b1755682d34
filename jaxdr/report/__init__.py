"""Words, tables and plots."""
