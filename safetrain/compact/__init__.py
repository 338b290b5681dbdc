"""How weights are stored: compact ones, 16-bit ones that training widens, and FSDP2's shards."""
