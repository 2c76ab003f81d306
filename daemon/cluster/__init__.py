"""The cluster's members, and the leases between heads and peers."""
