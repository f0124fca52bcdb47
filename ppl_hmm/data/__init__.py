"""What users bring, turned into flat values and offsets, and checked."""
