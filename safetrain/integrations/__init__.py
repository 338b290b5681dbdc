"""Adapters to other libraries. Each needs its library installed, and nothing imports them."""
