from besra.cli import main

main()
