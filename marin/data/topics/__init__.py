"""Sorting documents into cells by topic and quality, and counting them."""
