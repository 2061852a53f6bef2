"""Pictures, from where a request says they are to the pixels that a model takes."""
