"""The store's layout and records, on a disk or in a bucket."""
