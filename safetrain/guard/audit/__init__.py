"""Comparing a batch with fp32, and finding a cure."""
