"""Simulation studies, and designs with known truths."""
