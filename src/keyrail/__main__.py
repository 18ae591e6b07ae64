from keyrail.cli import main

main()
