"""Settings, presets, and the registry of parts. None of it needs torch."""
