# strace, which can kill a process at a chosen system call.
programs strace=strace
