from agentenv_trl.cli import main

main()
