"""Running models and measuring their differences, and the check behind every conversion."""
