"""What goes to disk: identities, the cache, bundles and tuning results."""
