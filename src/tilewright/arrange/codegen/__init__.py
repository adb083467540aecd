"""Puts a body on a grid and prints it as a Triton kernel."""
