"""A run and its four stages: discover, estimate, apply and summarize."""
