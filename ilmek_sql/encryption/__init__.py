"""Encrypting users' values on their way into the tables, and opening them on their way out."""
