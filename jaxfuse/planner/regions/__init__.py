"""Factorizations and running results outside any loop, which become loops with their neighbours."""
