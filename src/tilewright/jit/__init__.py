"""`tw.function`, `prepare`, `save` and `explain`, which connect tracing, compiling and tuning to the runtime."""
