"""The arrange-and-apply language: index maps, reading an application, and printing Triton."""
