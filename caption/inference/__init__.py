"""A whole model: the Captioner, its saved form, where its features come from, and what it says of images."""
