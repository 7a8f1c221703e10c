from minipaged.cli import main

main()
