"""A chat page on the HTTP app."""
