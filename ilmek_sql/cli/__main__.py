from ilmek_sql.cli import main

main(prog_name="ilmek")
