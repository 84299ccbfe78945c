"""What a model is worth: its loss on text, its concepts, and its scores on benchmarks."""
