"""Where scripts written for vLLM look for these names."""

from firstlight.offline.outputs import BeamSearchOutput, BeamSearchSequence

__all__ = ["BeamSearchOutput", "BeamSearchSequence"]
