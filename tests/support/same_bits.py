def fingerprint(output):
    """Everything in an answer that must repeat exactly."""
    return output.prompt_logprobs, [(choice.token_ids, choice.text, choice.logprobs) for choice in output.outputs]
