"""The equations: attention, the decoders, the loss and search. caption/paper.py has the paper's alone."""
