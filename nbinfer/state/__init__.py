"""What nbinfer keeps on disk. Later versions must keep reading all of it."""
