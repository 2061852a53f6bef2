"""How vLLM's examples show a vector."""

from collections.abc import Sequence

SHOWN = 4


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = [*map(str, embeds[:SHOWN]), *["..."] * (len(embeds) > SHOWN)]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")
