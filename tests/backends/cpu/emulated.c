/* Calls the functions that emulated.py asks for, on memory that the two share. */

#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef int64_t (*Function)(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);

/* The arguments are a file, its size, and the address to map it at. */
int main(int count, char **arguments) {
    void *wanted = (void *)atoll(arguments[3]);
    if (mmap(wanted, atoll(arguments[2]), PROT_READ | PROT_WRITE, MAP_SHARED, open(arguments[1], O_RDWR), 0) != wanted)
        return 1;
    for (int64_t call[7]; read(0, call, sizeof call) == sizeof call;) {
        const int64_t result = ((Function)call[0])(call[1], call[2], call[3], call[4], call[5], call[6]);
        if (write(1, &result, sizeof result) != sizeof result) return 1;
    }
    return 0;
}
