"""Configs as canonical JSON: encoding, hashing, comparing and restoring them."""
