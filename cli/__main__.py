from placerd.cli.main import main

main()
