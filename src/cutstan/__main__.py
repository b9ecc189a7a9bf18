from cutstan.cli import main

main()
