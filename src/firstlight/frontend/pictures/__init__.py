"""Fetching and decoding the pictures of a request."""
