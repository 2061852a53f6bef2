"""A request becomes tokens, and tokens become a reply."""
