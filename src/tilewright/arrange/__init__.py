"""The arrange-and-apply language, which turns an arrangement and an application into a `tw.function`.

The stages are `frontend`, `codegen`, `host` and `ninetoothed`, and each imports only from those before it. Start at
`make` in `host/kernel.py`.
"""
