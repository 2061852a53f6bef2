"""The accuracy bound: against float32 transformers, at most 1.5 times the error of transformers' own BF16."""

import numpy as np

from firstlight import SamplingParams

BOUND = 1.5


def random_prompts(lengths=(5, 70, 300), vocabulary=256):
    random = np.random.default_rng(1)
    return [random.integers(3, vocabulary, length).tolist() for length in lengths]


class Judge:
    def __init__(self, folder):
        import torch
        from transformers import AutoModelForCausalLM

        self.models = [
            AutoModelForCausalLM.from_pretrained(folder, dtype=kind) for kind in (torch.float32, torch.bfloat16)
        ]

    def logprobs(self, tokens):
        """Each token's logprob from the second on: in float32, and in BF16."""
        import torch

        ids = torch.tensor([tokens])
        with torch.inference_mode():
            rows = [model(ids).logits[0, :-1].float().log_softmax(-1) for model in self.models]
        return [row.gather(1, ids[0, 1:, None])[:, 0].numpy() for row in rows]

    def check(self, llm, prompts, new_tokens=40):
        params = [
            SamplingParams(seed=seed, max_tokens=new_tokens, ignore_eos=True, logprobs=0, prompt_logprobs=0)
            for seed in range(len(prompts))
        ]
        return check_outputs(llm.generate(prompts, params, use_tqdm=False), lambda _, tokens: self.logprobs(tokens))


def check_outputs(outputs, reference):
    """`reference(index, tokens)` gives both of transformers' runs. Returns the ratios of the mean errors."""
    errors = {"prompt": [], "generated": []}
    for index, output in enumerate(outputs):
        choice, split = output.outputs[0], len(output.prompt_token_ids) - 1
        tokens = output.prompt_token_ids + choice.token_ids
        maps = output.prompt_logprobs[1:] + choice.logprobs
        ours = np.array([entry[token].logprob for token, entry in zip(tokens[1:], maps, strict=True)])
        exact, rounded = reference(index, tokens)
        both = np.abs(np.stack([ours, rounded]) - exact)
        errors["prompt"].append(both[:, :split])
        errors["generated"].append(both[:, split:])
    ratios = {name: float(np.divide(*np.concatenate(parts, axis=1).mean(1))) for name, parts in errors.items()}
    assert all(ratio <= BOUND for ratio in ratios.values()), ratios
    return ratios
