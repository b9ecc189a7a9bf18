"""File, thread and progress helpers with no knowledge of Stan."""
