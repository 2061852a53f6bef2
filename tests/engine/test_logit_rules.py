"""The edits that a choice keeps up to date, against the rules applied afresh to its whole history."""

import random

import numpy as np
import pytest

from firstlight import SamplingParams
from firstlight.runner.logit_rules import LogitRules, SharedRules

TOKENS = range(12)


def afresh(params, prompt, output, stops, words):
    banned = {word[-1] for word in words if output[len(output) - len(word) + 1 :] == word[:-1]}
    banned |= set(stops if len(output) < params.min_tokens else ())
    if (last := params.repeat_last_n) is not None:
        seen = [*(("prompt", token) for token in prompt), *(("output", token) for token in output)][::-1][:last]
        prompt, output = ([token for part, token in seen if part == own] for own in ("prompt", "output"))
    return [
        (
            -np.inf if token in banned else params.logit_bias.get(token, 0),
            params.repetition_penalty if token in prompt + output else 1,
            params.presence_penalty * (token in output) + params.frequency_penalty * output.count(token),
        )
        for token in TOKENS
    ]


def spread(edits):
    assert edits["token"].tolist() == sorted(set(edits["token"].tolist()))
    given = {token: tuple(rest) for token, *rest in edits.tolist()}
    return [given.get(token, (0, 1, 0)) for token in TOKENS]


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("windowed", [False, True])
def test_edits_follow_the_history_and_a_fork_leaves_no_mark(seed, windowed):
    dice = random.Random(seed)
    params = SamplingParams(
        presence_penalty=dice.choice([0, 0.5]),
        frequency_penalty=dice.choice([0, -0.25]),
        repetition_penalty=dice.choice([1, 1.5]),
        min_tokens=dice.choice([0, 1, 6]),
        logit_bias=dict.fromkeys(dice.sample(TOKENS, dice.randrange(4)), 3),
        repeat_last_n=seed % 8 if windowed else None,
    )
    prompt, stops, output = dice.choices(TOKENS, k=4), dice.sample(TOKENS, 2), []
    words = [dice.choices(TOKENS[:5], k=dice.randint(1, 3)) for _ in range(dice.randrange(6))]
    shared = SharedRules(params, stops, words)
    rules = LogitRules(shared, shared.repeated_in(prompt))
    for token in dice.choices(TOKENS[:7], k=15):
        assert spread(rules.edits()) == afresh(params, prompt, output, stops, words)
        (fork := rules.fork()).accept(3)
        assert spread(fork.edits()) == afresh(params, prompt, [*output, 3], stops, words)
        rules.accept(token)
        output.append(token)
