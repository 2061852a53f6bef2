"""Reasoning and tool calls, found in a reply as it streams."""
