from thinkcheck.cli import main

main(prog_name="thinkcheck")
