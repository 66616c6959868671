"""One reader for each format of caption file."""
