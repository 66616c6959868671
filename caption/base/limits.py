"""Limits on input, far above real use. Past them the product refuses quickly, in bounded memory."""

MAX_PIXELS = 250_000_000  # of one image file
MAX_CAPTION_CHARACTERS = 20_000
MAX_WORDS = 1_000  # of a caption that is trained on, generated or attended
MAX_BEAM = 1_000
MAX_JSON_DEPTH = 100
MAX_UNPACKED_BYTES = 2_000_000_000  # of a gzipped caption file
