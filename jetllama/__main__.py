from jetllama.cli.main import main

main()
