"""`make gpu-check`: shows that nibble works on this machine's GPU, and how fast. It needs no network."""
