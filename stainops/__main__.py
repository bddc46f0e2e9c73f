from stainops.cli import main

main()
