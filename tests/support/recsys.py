"""A small invented catalogue, with rows in OpenOneRec's shape."""

import json
from itertools import product

from rollgym import add_sid_tokens
from rollgym.policies.tokenizer import Tokenizer

#: Item 20 shares item 0's SID. Both are (1, 2, 3).
CODES = [c for c in product((1, 2, 9), (2, 9), (3, 4, 9)) if c != (9, 2, 4)]
ITEMS = {str(n): codes for n, codes in enumerate(CODES)} | {"20": CODES[0]}


def sid(*codes, marked=False):
    text = "".join(f"<s_{level}_{code}>" for level, code in zip("abcd", codes, strict=False))
    return f"<|sid_begin|>{text}<|sid_end|>" if marked else text


def write_catalog(folder):
    path = folder / "index.json"
    path.write_text(
        json.dumps(
            {item: [f"<s_{a}_{n}>" for a, n in zip("abc", c, strict=True)] for item, c in ITEMS.items()}
        )
    )
    return path


def onerec_row(name="u1", history=((2, 9, 4), (9, 9, 3)), targets=((1, 2, 3),)):
    def message(role, sids, text=""):
        content = text + "".join(sid(*codes, marked=True) for codes in sids)
        return {"role": role, "content": [{"type": "text", "text": content}]}

    messages = [
        message("system", (), "Recommend."),
        message("user", history, "Seen: "),
        message("assistant", targets),
    ]
    return {"source": "video", "uuid": name, "messages": json.dumps(messages), "metadata": '{"uid": 7}'}


def sid_tokenizer(catalog, special=False):
    source = Tokenizer.load("bytes").source
    add_sid_tokens(source, catalog)
    if special:
        source.add_tokens(list(source.get_added_vocab()), special_tokens=True)
    return Tokenizer(source)


def save_sid_model(folder, catalog):
    from tests.support.models import random_model

    tokenizer = sid_tokenizer(catalog)
    random_model(vocab_size=tokenizer.size).save_pretrained(folder)
    tokenizer.source.save_pretrained(folder)
    return str(folder)


def brute_force(model, context, paths):
    """Each path's log-prob, from one plain pass for each."""
    import torch

    totals = []
    with torch.inference_mode():
        for path in paths:
            logprobs = model(torch.tensor([[*context, *path]])).logits[0, len(context) - 1 :].log_softmax(-1)
            totals.append(float(logprobs[range(len(path)), path].sum()))
    return totals
