"""The likelihood with random effects above the subject, from that of any route without them."""
