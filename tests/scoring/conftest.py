import random

import pytest


@pytest.fixture
def corpus():
    """Candidates and references over so few words that n-grams repeat and overlap."""
    rng = random.Random(0)

    def sentence(shortest):
        return " ".join(rng.choices("abcdefg", [9, 5, 3, 2, 1, 1, 0.2], k=rng.randint(shortest, 14)))

    references = [[sentence(1) for _ in range(rng.randint(1, 6))] for _ in range(120)]
    return ["", "x y x y z", *(sentence(0) for _ in range(118))], references
