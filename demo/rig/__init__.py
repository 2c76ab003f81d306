"""The demo's virtual boards, link and broker."""
