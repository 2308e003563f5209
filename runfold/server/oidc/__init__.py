"""Signing in with an OpenID Connect provider, and taking its access tokens."""
