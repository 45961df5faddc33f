from raytok.cli import main

main()
