// An init that does nothing but end its machine.
#include <sys/reboot.h>
#include <unistd.h>

int main(void) {
    return getpid() == 1 ? reboot(RB_AUTOBOOT) : 1;
}
