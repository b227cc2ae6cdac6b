"""Photos as files: decoding them, keeping them in shards, and drawing on them."""
