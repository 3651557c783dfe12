"""The documents of a result as one table, however many files hold them, and the search over such tables."""
