"""What scripts written for vLLM call after `del llm`, before they load another model."""

import gc


def cleanup_dist_env_and_memory(shutdown_ray: bool = False) -> None:
    """An engine's memory and ranks go with the last reference to it, so this only collects any that is in a cycle."""
    gc.collect()


destroy_model_parallel = destroy_distributed_environment = cleanup_dist_env_and_memory
