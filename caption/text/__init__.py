"""Tokenisers, the vocabulary and word vectors."""
