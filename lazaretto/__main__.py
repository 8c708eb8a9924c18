from lazaretto.cli.main import lazaretto

lazaretto(prog_name="lazaretto")
