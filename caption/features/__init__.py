"""Annotations of image files: their extraction and their cache."""
