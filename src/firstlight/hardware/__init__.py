"""What this machine has: cores, memory, GPUs and libraries."""
