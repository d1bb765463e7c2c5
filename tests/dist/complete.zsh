# Prints what zsh offers for a line: complete.zsh ZSH LINE. Completion needs a terminal.
zmodload zsh/zpty
cat >.zshrc <<'RC'
fpath=($PWD/zsh/site-functions $fpath)
autoload -U compinit && compinit -uD
compadd() {
  local -a found
  (( ${@[(I)-[ADO]]} )) || builtin compadd -O found "$@"
  print -rl -- $found >>offered
  builtin compadd "$@"
}
finish() { print FINISHED }
comppostfuncs=(finish)
PS1=READY
RC
: >offered
ZDOTDIR=$PWD TERM=xterm zpty shell "$1" -di
zpty -r shell seen '*READY*'
zpty -wn shell "$2"$'\t'
zpty -r shell seen '*FINISHED*'
zpty -d shell
cat offered
