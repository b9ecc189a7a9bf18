"""Compares stanli with CmdStan, and writes the table of the forms in which they agree."""
