"""All that reads or rewrites traced programs."""
