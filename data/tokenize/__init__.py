"""From text to token shards: tokenizers, documents, and the writer that can be interrupted."""
