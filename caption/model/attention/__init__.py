"""Where to look. The paper's two kinds of attention are in soft.py and hard.py."""
