"""Tokenizers, and turning documents into token caches."""
