"""A generated world of invented towns, so that every answer has to be looked up."""

import random

FACTS = {
    "river": ("It lies on the {} river.", "Which river flows through {}?"),
    "year": ("It was founded in {}.", "When was {} founded?"),
    "craft": ("It is known for {}.", "What is {} known for?"),
    "crop": ("Its farms grow {}.", "What do the farms of {} grow?"),
}
CRAFTS = "pottery glass lace candles boats clocks shoes paper rope bells knives carpets soap hats".split()  # noqa: SIM905
CROPS = "barley wheat apples rice beans olives grapes oats plums onions cotton corn peas tea".split()  # noqa: SIM905


def name(dice, syllables):
    return "".join(dice.choice("bdfgklmnprstv") + dice.choice("aeiou") for _ in range(syllables)).title()


def towns(count, seed=0):
    """Each town has a passage of four facts in a random order, and a question about one of them."""
    dice = random.Random(seed)
    names = dict.fromkeys(name(dice, 3) for _ in range(2 * count))
    for town in list(names)[:count]:
        values = {
            "river": name(dice, 2),
            "year": str(dice.randrange(1200, 1900)),
            "craft": dice.choice(CRAFTS),
            "crop": dice.choice(CROPS),
        }
        asked = dice.choice(list(FACTS))
        yield {
            "title": town,
            "text": " ".join(FACTS[fact][0].format(values[fact]) for fact in dice.sample(list(FACTS), 4)),
            "question": FACTS[asked][1].format(town),
            "answer": values[asked],
            "kind": asked,
        }
