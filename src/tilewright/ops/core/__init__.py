"""What all operators share: argument checks, dtype promotion, dimensions and the registry."""
