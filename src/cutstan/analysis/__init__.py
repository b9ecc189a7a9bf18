"""What each density term of a joint program reads, element by element and given the data."""
