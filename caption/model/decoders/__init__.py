"""Annotations to words. The paper's decoder is in bahdanau.py."""
