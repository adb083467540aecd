"""Reads what the user wrote.

An arrangement of `tensor.Tensor`s becomes index maps. `statements.read_application` then interprets the application's
syntax, and returns the `ir.Body` that `codegen` prints.
"""
