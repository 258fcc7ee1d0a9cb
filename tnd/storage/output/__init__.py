"""Writes results safely: destinations, replacement, leases, and tnd's own stores."""
