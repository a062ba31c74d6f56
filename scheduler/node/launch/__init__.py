"""Turns a launch into the plan that a shepherd carries out."""
