"""Tells people of what needs them, by a signed webhook or a chat message."""
