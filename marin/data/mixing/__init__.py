"""From a mixture's weights to the sequences that a run trains on."""
