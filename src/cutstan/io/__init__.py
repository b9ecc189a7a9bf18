"""Readers of users' data and draw files."""
