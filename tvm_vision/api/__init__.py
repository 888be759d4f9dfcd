"""One function for each operator: it checks its arguments, picks the variant, and makes one call into its module."""
