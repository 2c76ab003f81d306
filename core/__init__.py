"""Plans, profiles, observations and the search over them. Pure: no I/O, clock or threads."""
