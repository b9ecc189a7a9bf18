"""The CmdStan engine: programs compiled into shared libraries."""
