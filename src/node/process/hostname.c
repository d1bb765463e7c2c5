/* Preloaded so that gethostname() gives the job's name for this node. It links against nothing,
 * so the same file loads under any C library. */

#include <errno.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/utsname.h>

int gethostname(char *buffer, size_t size) {
    struct utsname kernel;
    const char *name = getenv("TRAINIT_NODE_HOSTNAME");
    if (name == NULL) {
        if (uname(&kernel) != 0) {
            return -1;
        }
        name = kernel.nodename;
    }
    for (size_t at = 0; at < size; at++) {
        if ((buffer[at] = name[at]) == '\0') {
            return 0;
        }
    }
    errno = ENAMETOOLONG;
    return -1;
}
