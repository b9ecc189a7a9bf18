"""Stan syntax: include expansion, the lexer, the parser, the syntax tree and the printer."""
