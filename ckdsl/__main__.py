from ckdsl.cli import main

main(prog_name="ckdsl")
