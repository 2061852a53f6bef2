"""Native libraries that read what clients send run in child processes, within limits on time and memory."""
