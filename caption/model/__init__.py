"""The encoder, attention, the decoders, search, and the Captioner that holds them."""
