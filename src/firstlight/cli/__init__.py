"""The firstlight command."""
