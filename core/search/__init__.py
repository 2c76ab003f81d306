"""The search for the shortlist of plans."""
