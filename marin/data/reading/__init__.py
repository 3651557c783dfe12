"""From a source's files to shards of documents."""
