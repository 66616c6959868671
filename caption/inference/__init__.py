"""A whole model: the Captioner, its saved form, and what it says of images."""
