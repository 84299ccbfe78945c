"""Models on disk and on the Hub: checkpoints, and model folders with a file for each format."""
