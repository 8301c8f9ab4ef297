from rollgym.cli import main

main()
