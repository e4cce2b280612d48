"""The limits on the size of a request, and on what all open calls may hold together."""
