"""Words in, numbers out. Nothing here imports torch."""
