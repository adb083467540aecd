"""Reads what the user wrote: arrangements become index maps, and an application becomes a body."""
