"""Settings, presets, and the registry of parts. None of it needs torch."""

from functools import partial

from caption.aliases import forwarded

__getattr__ = partial(forwarded, __name__)
