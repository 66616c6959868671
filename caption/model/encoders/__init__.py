"""Pixels to annotations."""
