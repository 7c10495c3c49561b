"""The commands for views, and for their identities and reviews."""
