from lazaretto.cli.main import main

main()
