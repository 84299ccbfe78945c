"""What a run measures as it goes, and where the numbers are written."""
