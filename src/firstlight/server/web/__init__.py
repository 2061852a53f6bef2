"""What a person opens in a browser: the chat page, and the description of the routes."""
