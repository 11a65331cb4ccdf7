"""What each method trains: one small objective a file, all run by the one training loop."""
