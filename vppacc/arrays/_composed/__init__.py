"""Arrays that are made of others."""
