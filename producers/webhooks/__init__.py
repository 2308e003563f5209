"""Receives signed webhooks: verify the raw bytes, append the delivery, and only then answer 2xx."""
