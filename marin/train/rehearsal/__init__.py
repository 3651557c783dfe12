"""`--rehearse`: trying training steps on the machines and the store at hand, before any data is fetched."""
