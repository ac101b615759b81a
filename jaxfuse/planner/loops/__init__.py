"""Loops whose lanes are independent, and how one thread comes to run all their steps."""
