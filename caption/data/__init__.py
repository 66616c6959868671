"""Data sets: their caption files, splits, images and regions; and generated scenes."""
