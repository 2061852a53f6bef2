"""From a log's bytes to findings: read, rebuild, observe, reason, prescribe."""
