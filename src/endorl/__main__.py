from endorl.cli import main

main()
