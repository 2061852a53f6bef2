"""One step: chunks of sequences in, sampled tokens out."""
