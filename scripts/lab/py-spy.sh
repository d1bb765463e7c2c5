# py-spy, and a Python for it to read.
venv py-spy
