"""Where to look: scores, windows and readouts. The paper's hard attention is in hard.py."""
