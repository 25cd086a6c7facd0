from karat._program import main

main()
