"""The routes of models that pool."""

from firstlight.server.endpoint import Post

POSTS: dict[str, Post] = {}
