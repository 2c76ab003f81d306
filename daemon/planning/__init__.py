"""A head's decisions, and how they are put in force."""
