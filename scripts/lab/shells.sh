# The shells that have completions, and a reader for the manual page.
programs bash=bash zsh=zsh fish=fish mandoc=mandoc
