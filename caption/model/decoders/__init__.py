"""Annotations to words. The paper's decoder is in bahdanau.py."""

from functools import partial

from caption.aliases import forwarded

__getattr__ = partial(forwarded, __name__)
