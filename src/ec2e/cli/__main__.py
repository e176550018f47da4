from ec2e.cli.main import main

main(prog_name="ec2e")
