"""The ranks of a job: their devices, how the model is sharded over them, and how they stay in step."""
