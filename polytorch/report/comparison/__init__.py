"""A comparison's trials as a table, as CSV and as a picture."""
