"""How often the audit raises a false alarm on half-precision episodes, and how often it finds each fault.

python -m benchmarks.audit [--model MODEL] [--precision bfloat16] [--pool DIR]

A pool of episodes is sampled once. A trial draws a few of them, damages them, and audits them as it would
another pipeline's file, so that only the log-probs can give a fault away.
"""

import argparse
import copy
import functools
import random
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.audit_pool import sample_pool
from benchmarks.figures import report
from rollgym.analysis.audit.checks import Audit
from rollgym.analysis.audit.logprobs.local import LocalReference
from rollgym.analysis.audit.result import Cause
from rollgym.policies.hf.policy import load_model
from rollgym.runs.folder import read_episodes

TEMPERATURES = (0.7, 1.0)
#: The recorded temperature, as a multiple of the true one.
WRONG_TEMPERATURES = (0.95, 1.05)
EPISODES_IN_A_TRIAL = 3


class CachedReference(LocalReference):
    """The product's reference, which here computes nothing twice. A model's last pass is kept too."""

    def __init__(self, model, half_precision_copy):
        super().__init__(model, half_precision_copy)
        self.comparisons, self.last_passes = {}, {}
        for name, each in (("exact", model), ("half", half_precision_copy)):
            each.forward = self.keeping_last_pass(name, each.forward)

    def keeping_last_pass(self, name, forward):
        @functools.wraps(forward)
        def cached(ids, *, logits_to_keep, **options):
            if options["use_cache"]:
                return forward(ids, logits_to_keep=logits_to_keep, **options)
            key = ids.tolist(), logits_to_keep.tolist()
            if self.last_passes.get(name, [None])[0] != key:
                self.last_passes[name] = key, forward(ids, logits_to_keep=logits_to_keep, **options)
            return self.last_passes[name][1]

        return cached

    def compare(self, prompt, response, tokens):
        key = tuple(prompt), tuple(response), tokens[0].temperature
        if key not in self.comparisons:
            self.comparisons[key] = super().compare(prompt, response, tokens)
        return replace(self.comparisons[key], recorded=np.array([token.logprob for token in tokens]))


def audit(reference, episodes):
    """Whether the audit failed, and its result."""
    checker = Audit(model=reference)
    faults = [
        checker.check_outside(episode, has_logprobs=True, name="", in_sample=True) for episode in episodes
    ]
    result = checker.conclude()
    return any(faults) or result.failed, result


def sampled_positions(episode):
    return [position for position, trained in enumerate(episode.loss_mask) if trained]


def misstate_temperature(episode, factor):
    for segment in episode.segments:
        if segment.origin == "policy":
            segment.temperature *= factor


class Trials:
    """Each kind of damage edits a trial's episodes, and returns a test of whether a diagnosis is right."""

    def __init__(self, reference, pools):
        self.reference, self.pools = reference, pools
        episodes = [episode for pool in pools for episode in pool]
        self.words = [episode.response_ids[at] for episode in episodes for at in sampled_positions(episode)]
        self.likeliest = {}
        self.temperature_errors = []
        for episode in episodes:
            for factor in (1, *WRONG_TEMPERATURES):
                changed = copy.deepcopy(episode)
                misstate_temperature(changed, factor)
                audit(reference, [changed])
            logits = reference.last_passes["exact"][1].logits[0]
            pairs = logits.topk(2).indices.tolist()
            self.likeliest[tuple(episode.response_ids)] = dict(
                zip(sampled_positions(episode), pairs, strict=True)
            )

    def run(self, damage, trials):
        counts = Counter()
        for seed in range(trials):
            chance = random.Random(f"{damage.__name__} {seed}")
            episodes = copy.deepcopy(chance.sample(self.pools[seed % len(self.pools)], EPISODES_IN_A_TRIAL))
            is_right = damage(episodes, chance)
            failed, result = audit(self.reference, episodes)
            counts["tokens"] += result.recomputed
            counts["failed"] += failed
            counts["named"] += failed and is_right(result.diagnosis)
        return counts

    def clean(self, episodes, chance):
        return lambda diagnosis: False

    def shift(self, episodes, chance):
        step = chance.choice([-1, 1])
        for episode in episodes:
            positions = sampled_positions(episode)
            shifted = np.roll([episode.logprobs[at] for at in positions], step)
            for at, logprob in zip(positions, shifted.tolist(), strict=True):
                episode.logprobs[at] = logprob
        return lambda diagnosis: diagnosis.cause is Cause.SHIFT

    def temperature(self, episodes, chance):
        factor = chance.choice(WRONG_TEMPERATURES)
        for episode in episodes:
            misstate_temperature(episode, factor)

        def is_right(diagnosis):
            if diagnosis.cause is Cause.TEMPERATURE:
                self.temperature_errors.append(abs(diagnosis.factor * factor - 1))
            return diagnosis.cause is Cause.TEMPERATURE

        return is_right

    def swap(self, episodes, chance):
        """For any other token of the pool, so usually a common word."""
        return self.change_one(episodes, chance, lambda episode, at: chance.choices(self.words, k=100))

    def likely_swap(self, episodes, chance):
        """For the token that the model likes best among the others, which is the hardest to see."""
        return self.change_one(
            episodes, chance, lambda episode, at: self.likeliest[tuple(episode.response_ids)][at]
        )

    def change_one(self, episodes, chance, candidates):
        episode = chance.choice(episodes)
        at = chance.choice(sampled_positions(episode))
        episode.response_ids[at] = next(n for n in candidates(episode, at) if n != episode.response_ids[at])
        return lambda diagnosis: diagnosis.cause is Cause.TOKEN and diagnosis.position == at


def measure(reference, pools, count):
    trials = Trials(reference, pools)
    failed, whole = audit(reference, [episode for pool in pools for episode in pool])
    print(f"the whole pool {'FAILS' if failed else 'passes'}: {whole.recomputed} tokens")
    print(f"  {whole.statistics}\n  {whole.noise}", flush=True)
    targets = {
        trials.clean: {"at_most": 0.01},
        trials.shift: {"at_least": 1},
        trials.temperature: {"at_least": 1},
        trials.swap: {"at_least": 0.9},
        trials.likely_swap: None,
    }
    for damage, target in targets.items():
        counts = trials.run(damage, count)
        print(
            f"{damage.__name__}: {counts['failed']} of {count} failed the audit, and {counts['named']} "
            f"got the right cause; {counts['tokens'] // count} tokens a trial",
            flush=True,
        )
        if target:
            report("  share that failed", counts["failed"] / count, **target)
    print(f"the estimates of the temperature are within {max(trials.temperature_errors, default=0):.2%}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="bfloat16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--episodes", type=int, default=24, help="in the pool, at each temperature")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--pool", type=Path, help="a folder in which to keep the pool")
    given = parser.parse_args()
    pools = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed, temperature in enumerate(TEMPERATURES, 1):
            folder = (given.pool or Path(scratch)) / f"{given.precision}-{temperature}"
            sample_pool(
                folder,
                given.model,
                episodes=given.episodes,
                temperature=temperature,
                seed=seed,
                precision=given.precision,
                device=given.device,
            )
            pools.append([record.sequences[0] for record in read_episodes(folder)])
    models = (load_model(given.model, given.device, dtype) for dtype in ("float32", given.precision))
    measure(CachedReference(*models), pools, given.trials)


if __name__ == "__main__":
    main()
