"""The rank protocol: how ranks agree on each collective, and what happens when they cannot."""
