"""The words that name COCO's categories. The lists were written by a language model, not by annotators."""

import functools
from collections.abc import Collection, Sequence

from caption.text.tokenisers import tokenise

# Beside the category's own name. Plurals are made by rule.
SYNONYMS = {
    "person": "man, woman, boy, girl, child, kid, baby, toddler, infant, teenager, teen, adult, guy, lady, "
    "gentleman, male, female, player, skier, snowboarder, surfer, skateboarder, skater, rider, biker, "
    "cyclist, bicyclist, motorcyclist, batter, catcher, umpire, chef, worker, officer, policeman, fireman, "
    "soldier, businessman, pedestrian, passenger, student, tourist, mother, father, bride, groom, cowboy, "
    "athlete",
    "bicycle": "bike",
    "car": "automobile, sedan, suv, taxi, minivan, van, jeep",
    "motorcycle": "motorbike, motor bike, motor cycle, dirt bike, bike, moped, scooter",
    "airplane": "plane, aeroplane, air plane, aircraft, airliner, jet, jetliner, biplane",
    "bus": "minibus",
    "train": "locomotive, tram, trolley, train car",
    "truck": "pickup, lorry, firetruck, fire engine",
    "boat": "ship, sailboat, canoe, kayak, yacht, ferry, motorboat",
    "traffic light": "traffic signal, stoplight, stop light",
    "fire hydrant": "hydrant",
    "parking meter": "meter",
    "bird": "duck, goose, gull, seagull, pigeon, parrot, owl, swan, eagle, pelican, ostrich",
    "cat": "kitten, kitty",
    "dog": "puppy, pup, terrier, retriever, poodle, bulldog",
    "horse": "pony, foal, stallion",
    "sheep": "lamb, ram, ewe",
    "cow": "cattle, bull, calf, ox",
    "bear": "grizzly, panda",
    "backpack": "back pack, rucksack",
    "umbrella": "parasol",
    "handbag": "purse, hand bag",
    "tie": "necktie, bowtie",
    "suitcase": "suit case, luggage",
    "frisbee": "frisbe, disc",
    "skis": "ski",
    "snowboard": "snow board",
    "sports ball": "ball, soccer ball, tennis ball",
    "baseball bat": "bat",
    "baseball glove": "glove, mitt",
    "skateboard": "skate board",
    "surfboard": "surf board",
    "tennis racket": "racket, racquet, tennis racquet",
    "wine glass": "wineglass",
    "cup": "mug, teacup",
    "sandwich": "burger, hamburger, cheeseburger",
    "hot dog": "hotdog",
    "donut": "doughnut",
    "cake": "cupcake, cheesecake",
    "chair": "armchair, stool",
    "couch": "sofa, loveseat",
    "potted plant": "plant, houseplant",
    "dining table": "table",
    "toilet": "toilet bowl, urinal",
    "tv": "television, monitor",
    "laptop": "lap top",
    "remote": "controller",
    "cell phone": "phone, cellphone, smartphone, smart phone, mobile phone, iphone",
    "oven": "stove",
    "microwave": "microwave oven",
    "refrigerator": "fridge",
    "teddy bear": "teddy, teddybear, stuffed bear, stuffed animal",
    "hair drier": "hair dryer, hairdryer, blow dryer",
    "toothbrush": "tooth brush",
}
# These hold a category's word without naming it.
_OTHER_THINGS = (
    "toilet paper, train station, train track, bus stop, bus station, ski slope, ski lift, ski pole, "
    "ski resort, jet ski, mouse pad, pizza box, orange juice, dog park, bike lane"
)
_MODIFIERS = {"baby", "adult", "male", "female", "mother", "passenger", "cowboy"}  # as in "baby elephant"
_MODIFIED = {"elephant", "giraffe", "zebra", "animal", "hat", "boot"}
_AFTER_FRUIT = {
    "on",
    "in",
    "with",
    "is",
    "sits",
    "sitting",
    "next",
    "that",
    "slice",
    "slices",
}  # not the colour
_IRREGULAR = {
    "person": "people",
    "child": "children",
    "goose": "geese",
    "mouse": "mice",
    "knife": "knives",
    "calf": "calves",
    "ox": "oxen",
    "bus": "busses",
}

Phrase = tuple[str, ...]


def first_namings(words: Sequence[str], categories: Collection[str]) -> dict[str, int]:
    """Where each of `categories` is first named, in order of naming. The longest phrase wins."""
    phrases = _phrases(frozenset(categories).difference(SYNONYMS))
    longest = 2 + max((name.count(" ") for name in categories), default=0)
    found: dict[str, int] = {}
    index = 0
    while index < len(words):
        options = (tuple(words[index : index + length]) for length in range(longest, 0, -1))
        phrase = next((option for option in options if option in phrases), ())
        if phrase and not _describes_next(phrase, words[index + len(phrase) :], phrases):
            for name in sorted(phrases[phrase]):
                if name in categories:
                    found.setdefault(name, index)
                    break
        index += len(phrase) or 1
    return found


def _describes_next(phrase: Phrase, rest: Sequence[str], phrases: dict[Phrase, set[str]]) -> bool:
    if not rest or len(phrase) > 1:
        return False
    if phrase[0] == "orange":
        return rest[0] not in _AFTER_FRUIT
    return phrase[0] in _MODIFIERS and (
        (rest[0],) in phrases or any(rest[0] in _forms(word) for word in _MODIFIED)
    )


@functools.lru_cache(maxsize=256)
def _phrases(others: frozenset[str]) -> dict[Phrase, set[str]]:
    """The categories that each phrase may name, with `others` known by their own names alone."""
    phrases = dict(_listed_phrases())
    for name in others:
        for phrase in _spellings(name):
            phrases[phrase] = phrases.get(phrase, set()) | {name}
    return phrases


@functools.cache
def _listed_phrases() -> dict[Phrase, set[str]]:
    phrases: dict[Phrase, set[str]] = {
        p: set() for text in _OTHER_THINGS.split(", ") for p in _spellings(text)
    }
    for name, synonyms in SYNONYMS.items():
        for text in (name, *synonyms.split(", ")):
            for phrase in _spellings(text):
                phrases.setdefault(phrase, set()).add(name)
    return phrases


def _spellings(text: str) -> list[Phrase]:
    words = tokenise(text.replace("_", " "))
    spaced = [(*words[:-1], last) for last in _forms(words[-1])] if words else []
    return spaced + [("-".join(phrase),) for phrase in spaced]


def _forms(word: str) -> set[str]:
    """The singular and its plurals."""
    if word.endswith("man"):
        plural = word[:-3] + "men"
    elif word.endswith("y") and not word.endswith(("ay", "ey", "oy", "uy")):
        plural = word[:-1] + "ies"
    else:
        plural = word + ("es" if word.endswith(("s", "x", "ch", "sh")) else "s")
    return {word, plural, _IRREGULAR.get(word, word)}
