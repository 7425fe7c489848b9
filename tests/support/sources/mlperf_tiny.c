/* Enough of MLPerf Tiny's device protocol to test against. The model takes 70 bytes, and gives their sum and the last. */
#include "mcu_agent.h"

static char command[81];
static uint8_t buffer[100];
static unsigned expected, stored;

static void print(const char *text) {
    while (*text) mcu_port_write(*text++);
}

static void print_number(unsigned n) {
    if (n > 9) print_number(n / 10);
    mcu_port_write('0' + n % 10);
}

static const char *after(const char *prefix) {
    const char *text = command;
    while (*prefix) if (*prefix++ != *text++) return 0;
    return text;
}

static int digit(char c) { return c > '9' ? c - 'a' + 10 : c - '0'; }

static void obey(void) {
    const char *rest;
    if (after("profile")) {
        print("m-profile-[test]\r\nm-model-[ad01]\r\n");
    } else if ((rest = after("db load "))) {
        for (expected = stored = 0; *rest; rest++) expected = 10 * expected + digit(*rest);
        print(expected > sizeof buffer ? "Supplied buffer size " : "m-[Expecting ");
        print_number(expected);
        print(expected > sizeof buffer ? " exceeds maximum of 100\n" : " bytes]\r\n");
    } else if ((rest = after("db "))) {
        for (; *rest; rest += 2) buffer[stored++] = digit(rest[0]) * 16 + digit(rest[1]);
        if (stored == expected) print("m-load-done\r\n");
    } else if (after("infer 1 0")) {
        unsigned sum = 0;
        for (int i = 0; i < 70; i++) sum += buffer[i];
        if (stored != 70) print("Input db has the wrong size\r\n");
        if (sum == 70 * 7) print("Invoke failed.\r\n");
        print("m-infer-start-1\r\nm-lap-us-1\r\nm-lap-us-2\r\nm-infer-done\r\nm-results-[");
        print_number(sum);
        print(".000,-");
        print_number(buffer[69]);
        print(sum % 2 ? ".500,]\r\n" : ".500]\r\n"); /* some ports end with a comma */
    } else {
        print("e-[Unknown command: ");
        print(command);
        print("]\r\n");
    }
}

int main(void) {
    print("\033[2Jm-init-done\r\n");
    for (;;) {
        unsigned length = 0;
        print("m-ready\r\n");
        for (char c; (c = mcu_port_read()) != '%';) if (length < 80) command[length++] = c;
        command[length] = 0;
        obey();
    }
}
