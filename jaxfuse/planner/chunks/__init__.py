"""Splits a scan whose state is affine in itself into chunks of time, which run side by side."""
