"""Scores and searches the items of many prompts in one pass.

For a model this small, the engine's work on each episode costs far more than the model. So ranking
thousands of users, and finding the few tasks whose group is not flat, are done here.
"""

from inspect import signature

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

BATCH = 32


def pad_left(prompts):
    """The ids, and for each position those that it may attend to. Padding attends only to itself."""
    ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True, padding_side="left")
    width = ids.shape[1]
    is_real = torch.arange(width) >= width - torch.tensor([len(prompt) for prompt in prompts])[:, None]
    causal = torch.ones(width, width, dtype=torch.bool).tril()
    return ids, (causal & is_real[:, None]) | torch.eye(width, dtype=torch.bool)


def item_logprobs(model, prompts, items):
    """The log-prob of each item after its prompt. `items` holds ids by prompt, item and level.

    A prompt's items follow it in one row, so it is computed once. A mask hides them from each other.
    """
    rows, count, levels = items.shape
    ids, prompt_mask = pad_left(prompts)
    width = ids.shape[1]
    fed = torch.cat([ids, items[:, :, :-1].flatten(1)], 1)  # an item's last token is never an input
    positions = torch.cat([torch.arange(width), width + torch.arange(levels - 1).repeat(count)])
    mask = torch.zeros(rows, len(positions), len(positions), dtype=torch.bool)
    mask[:, :width, :width] = prompt_mask
    mask[:, width:, :width] = prompt_mask[:, -1:]
    mask[:, width:, width:] = torch.block_diag(*[torch.ones(levels - 1, levels - 1).tril()] * count).bool()

    output = model.model(fed, attention_mask=mask[:, None], position_ids=positions[None], use_cache=False)
    after_prompt = output.last_hidden_state[:, width - 1, None, None].expand(rows, count, 1, -1)
    within_items = output.last_hidden_state[:, width:].view(rows, count, levels - 1, -1)
    logprobs = model.lm_head(torch.cat([after_prompt, within_items], 2)).log_softmax(-1)
    return logprobs.gather(3, items[..., None]).sum((2, 3))


class Ranker:
    """The same beam search as the environment's, over `catalog`, which lists each item's ids."""

    def __init__(self, model, catalog):
        self.model, self.levels = model, len(catalog[0])
        # The name changed within transformers 5.
        self.cache_name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
        nodes, edges = {(): 0}, []
        for item in map(tuple, catalog):
            for level, token in enumerate(item):
                is_last = level == self.levels - 1
                child = 0 if is_last else nodes.setdefault(item[: level + 1], len(nodes))
                edges.append((nodes[item[:level]], token, child))
        parents, tokens, children = torch.tensor(edges, dtype=torch.int32).T
        #: By a prefix's number and a token: the longer prefix's number, or -1 if no item begins so.
        self.children = torch.full((len(nodes), model.config.vocab_size), -1, dtype=torch.int32)
        self.children[parents, tokens] = children

    def ranks(self, prompts, targets, width):
        """Each target's place in its prompt's beam, from 1, or infinity if the beam misses it."""
        ranks = torch.empty(len(prompts))
        by_length = sorted(range(len(prompts)), key=lambda at: len(prompts[at]))  # so that little is padding
        for start in range(0, len(prompts), BATCH):
            batch = by_length[start : start + BATCH]
            beams = self.search([prompts[at] for at in batch], width)
            hits = (beams == torch.tensor([[targets[at]] for at in batch])).all(2)
            ranks[batch] = torch.where(hits.any(1), hits.int().argmax(1) + 1, torch.inf)
        return ranks

    @torch.no_grad()
    def search(self, prompts, width):
        """Ids by prompt, rank and level. The first level must have at least `width` codes."""
        ids, mask = pad_left(prompts)
        cache = {self.cache_name: DynamicCache()}
        states = self.model.model(ids, attention_mask=mask[:, None], **cache).last_hidden_state[:, -1:]
        visible, rows = mask[:, -1:], torch.arange(len(prompts))[:, None]
        nodes, totals = torch.zeros_like(rows), torch.zeros(rows.shape)
        beams = torch.zeros(len(prompts), 1, 0, dtype=torch.long)
        for level in range(self.levels):
            children = self.children[nodes]
            logprobs = self.model.lm_head(states).log_softmax(-1).masked_fill_(children < 0, -torch.inf)
            totals, best = (totals[..., None] + logprobs).flatten(1).topk(width)
            parents, tokens = best // logprobs.shape[2], best % logprobs.shape[2]
            nodes = children[rows, parents, tokens]
            beams = torch.cat([beams[rows, parents], tokens[..., None]], 2)
            if level < self.levels - 1:
                # The cache keeps every token that was tried, and each new one sees only its ancestors.
                itself = torch.eye(width, dtype=torch.bool).expand(len(prompts), -1, -1)
                visible = torch.cat([visible[rows, parents], itself], 2)
                positions = torch.full_like(tokens, ids.shape[1] + level)
                output = self.model.model(tokens, visible[:, None], position_ids=positions, **cache)
                states = output.last_hidden_state
        return beams
