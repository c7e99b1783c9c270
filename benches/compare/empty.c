// An init that only says that it was reached, and ends its machine.
#include <sys/reboot.h>
#include <termios.h>
#include <unistd.h>

int main(void) {
    if (getpid() != 1 || write(1, "empty init\n", 11) < 0) return 1;
    tcdrain(1);
    return reboot(RB_AUTOBOOT);
}
