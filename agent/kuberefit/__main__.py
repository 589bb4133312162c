from kuberefit.cli import main

main()
