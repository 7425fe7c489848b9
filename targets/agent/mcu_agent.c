/* The agent of mcu-harness. It answers each frame from the host by writing memory, running a job and reading memory.
 * A job is a list of steps, which call one function for many rows of inputs and check what it has done to memory.
 * To paint memory is to fill it with one byte, so that a later write shows. docs/protocol.md has the details. */
#include "mcu_agent.h"

#include <stddef.h>

#define VERSION 2
#define REQUEST_BYTES 18
#define REPLY_BYTES 12
#define CRC_OF_A_GOOD_FRAME 0x2144DF1CUL /* of any bytes that end with their own CRC */
#define NOINLINE __attribute__((noinline))
#define NAKED __attribute__((naked, noinline))

enum { HELLO, EXCHANGE, RESET };                /* the kinds of request */
enum { OK, NOT_CONNECTED, FAULT, STEP_FAILED }; /* the status of a reply */
/* The kinds of step. From FILL on, they are pairs: one that prepares, and the one that checks on it. */
enum { CALL, GATHER, SCATTER, COMPARE, SUM_FLASH, FILL, SURVEY, PAINT, GUARD, SUM, WATCH };

typedef uintptr_t word;
typedef word __attribute__((may_alias)) any_word;

/* CORE_WORDS of registers and STACKED_WORDS on the stack are set for a call. */
#if defined(__AVR__)
#define CORE_WORDS 14
#define JOB_BYTES 256 /* roughly, of a small job */
#elif defined(__riscv)
#define CORE_WORDS 20
#define STACKED_WORDS 8
#define JOB_BYTES 640
#else
#define CORE_WORDS 12
#define STACKED_WORDS 12
#define JOB_BYTES 640
#endif

#ifdef __ARM_FP
#define HAS_FPU 1
#else
#define HAS_FPU 0
#endif

/* Frames and the data of a call share evenly what a small job leaves of the buffer. */
#define HALF_BYTES (MCU_AGENT_BUFFER_BYTES > 8192 ? 4096 : MCU_AGENT_BUFFER_BYTES / 16 * 8)
#define FRAME_BYTES (HALF_BYTES > JOB_BYTES + 96 ? HALF_BYTES - JOB_BYTES : 96)

#if MCU_AGENT_BUFFER_BYTES < 512 || (MCU_AGENT_BUFFER_BYTES < 1024 && !defined(__AVR__))
#error "MCU_AGENT_BUFFER_BYTES, or buffer_bytes in board.toml, must be at least 1024, or 512 on AVR"
#endif

/* The argument registers come first. What a function must preserve follows in one piece. */
struct registers {
    word core[CORE_WORDS], stack_pointer, interrupt_mask;
#if HAS_FPU
    word floats[32]; /* s16 to s31, then s0 to s15 */
#endif
};

/* `size` is in bytes, and `stride` is how far an address moves on with each row. */
struct step {
    word kind, to, from, size, stride;
};

/* The job starts the workspace, which is the rest of the buffer after a frame. The host writes all after `after`. */
struct job {
    uint32_t total;         /* the sum of all bytes that this run has scattered */
    uint32_t ticks;         /* of the last call */
    struct registers after; /* as the last call left them */
#ifdef STACKED_WORDS
    word stacked[STACKED_WORDS];
#endif
    struct registers before; /* as a call gets them */
    uint32_t most_ticks;     /* after which a run ends early */
    word function;
    word outer_steps; /* so many of the steps are taken before and after the rows, and the rest for each row */
    word all_steps;
    struct step steps[];
};

static union {
    uint8_t bytes[MCU_AGENT_BUFFER_BYTES];
    uint64_t alignment;
} __attribute__((aligned(8))) mcu_agent_buffer;

static struct {
    uint32_t sequence; /* of the last request that was taken */
    uint32_t detail;   /* by status: the lowest change that a survey found, the PC of a fault, or the failed step */
    uint16_t row;      /* how many the last run has finished */
    uint8_t connected, status;
    uint8_t run; /* the number of the last run, which is also its paint */
} mcu_agent_state;

#define FRAME mcu_agent_buffer.bytes
#define JOB ((volatile struct job *)(mcu_agent_buffer.bytes + FRAME_BYTES))
#define STATE mcu_agent_state
#define FIELD(name) "i"(&mcu_agent_buffer.bytes[FRAME_BYTES + offsetof(struct job, name)])
#define BYTE(address) (*(volatile uint8_t *)(address))
#define WORD(address) (*(volatile any_word *)(address))

/* Each architecture supplies these:
 * mcu_agent_yardstick returns the stack pointer in a known time, which tells the host what a call costs around it.
 * mcu_agent_enter calls a function with the registers `before`, and stores them in `after`. It trusts none of them.
 * mcu_mask reads the interrupt mask. MASK and UNMASK hold interrupts off, and SPIN is a loop of known length. */
#if defined(__arm__)

#if HAS_FPU
#define WITH_FPU(text) text
#else
#define WITH_FPU(text)
#endif
NAKED static void mcu_agent_yardstick(void) { __asm__("mov r0, sp\n bx lr"); }
NAKED static void mcu_agent_enter(word function __attribute__((unused))) {
    __asm__ volatile(
        ".syntax unified\n mov r12, r0\n push {r3-r7, lr}\n"
        "mov r4, r8\n mov r5, r9\n mov r6, r10\n mov r7, r11\n push {r4-r7}\n"
        WITH_FPU("vpush {s16-s31}\n")
        "ldr r0, =%c0\n sub sp, #48\n mov r1, sp\n str r1, [r0, #96]\n" /* before.stack_pointer */
        ".rept 2\n ldm r0!, {r2-r7}\n stm r1!, {r2-r7}\n .endr\n"       /* stacked; this leaves r0 at `before` */
        WITH_FPU("add r1, r0, #56\n vldm r1!, {s16-s31}\n vldm r1, {s0-s15}\n")
        "adds r0, #32\n ldm r0!, {r4-r7}\n mov r8, r4\n mov r9, r5\n mov r10, r6\n mov r11, r7\n"
        "subs r0, #48\n ldm r0, {r0-r7}\n"
        "blx r12\n"
        "ldr r2, =%c1\n stm r2!, {r0, r1}\n adds r2, #8\n stm r2!, {r4-r7}\n"
        "mov r3, r8\n mov r4, r9\n mov r5, r10\n mov r6, r11\n mov r7, sp\n stm r2!, {r3-r7}\n"
        WITH_FPU("adds r2, #4\n vstm r2!, {s16-s31}\n vstm r2, {s0-s15}\n")
        "ldr r0, =%c0\n ldr r0, [r0, #96]\n adds r0, #48\n mov sp, r0\n"
        WITH_FPU("vpop {s16-s31}\n")
        "pop {r4-r7}\n mov r8, r4\n mov r9, r5\n mov r10, r6\n mov r11, r7\n pop {r3-r7, pc}\n .ltorg"
        : : FIELD(stacked), FIELD(after));
}
NOINLINE static word mcu_mask(void) {
    word primask, faultmask = 0, basepri = 0;
    __asm__ volatile("mrs %0, primask" : "=r"(primask));
#if __ARM_ARCH_ISA_THUMB == 2
    __asm__ volatile("mrs %0, faultmask\n mrs %1, basepri" : "=r"(faultmask), "=r"(basepri));
#endif
    return primask | faultmask << 1 | basepri << 8;
}
#define MASK() __asm__ volatile("cpsid i")
#define UNMASK(mask) __asm__ volatile("msr primask, %0" : : "r"(mask))
#define SPIN(n) \
    __asm__ volatile(".syntax unified\n 1: .rept 30\n adds %0, #1\n .endr\n subs %0, #31\n bne 1b" : "+l"(n) : : "cc")
#define FLASH_BYTE(address) BYTE(address)
#define RESTART() (*(volatile uint32_t *)0xE000ED0C = 0x05FA0004) /* AIRCR.SYSRESETREQ */

#elif defined(__riscv)

#define KEPT "s0, s1, s2, s3, s4, s5, s6, s7, s8, s9, s10, s11"
#define ALL "a0, a1, a2, a3, a4, a5, a6, a7, " KEPT
#define EACH(instruction, registers, offset, base) \
    ".set .Lmcu_at, " offset "\n .irp r, " registers "\n" instruction " \\r, .Lmcu_at(" base ")\n" \
    ".set .Lmcu_at, .Lmcu_at + 4\n .endr\n"
NAKED static void mcu_agent_yardstick(void) { __asm__("mv a0, sp\n ret"); }
NAKED static void mcu_agent_enter(word function __attribute__((unused))) {
    __asm__ volatile(
        "mv t1, a0\n addi sp, sp, -96\n" EACH("sw", "ra, " KEPT, "32", "sp")
        "lla t2, %0\n sw sp, 112(t2)\n" /* before.stack_pointer */
        EACH("lw", "a0, a1, a2, a3, a4, a5, a6, a7", "0", "t2") EACH("sw", "a0, a1, a2, a3, a4, a5, a6, a7", "0", "sp")
        EACH("lw", ALL, "32", "t2")
        "jalr t1\n"
        "lla t2, %1\n" EACH("sw", ALL ", sp", "0", "t2")
        "lla t2, %0\n lw sp, 112(t2)\n" EACH("lw", "ra, " KEPT, "32", "sp") "addi sp, sp, 96\n ret"
        : : FIELD(stacked), FIELD(after));
}
NOINLINE static word mcu_mask(void) {
    word status;
    __asm__ volatile("csrr %0, mstatus" : "=r"(status));
    return status & 8;
}
#define MASK() __asm__ volatile("csrci mstatus, 8")
#define UNMASK(mask) __asm__ volatile("csrs mstatus, %0" : : "r"(mask))
#define SPIN(n) __asm__ volatile("1: .rept 30\n addi %0, %0, 1\n .endr\n addi %0, %0, -31\n bnez %0, 1b" : "+r"(n))
#define FLASH_BYTE(address) BYTE(address)
#define RESTART() __asm__("csrci mstatus, 8\n tail _start") /* the architecture has no reset for software */

#elif defined(__AVR__)

#include <avr/pgmspace.h>
#include <util/crc16.h>
#define KEPT "2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 28, 29"
#define ALL "18, 19, 20, 21, 22, 23, 24, 25, " KEPT
NAKED static void mcu_agent_yardstick(void) { __asm__("in r24, __SP_L__\n in r25, __SP_H__\n ret"); }
NAKED static void mcu_agent_enter(word function __attribute__((unused))) {
    __asm__ volatile(
        "movw r30, r24\n .irp n, " KEPT "\n push r\\n\n .endr\n"
        "in r0, __SP_L__\n sts %0 + 28, r0\n in r0, __SP_H__\n sts %0 + 29, r0\n" /* before.stack_pointer */
        "ldi r26, lo8(%0)\n ldi r27, hi8(%0)\n .irp n, " ALL "\n ld r\\n, X+\n .endr\n"
        "icall\n"
        "ldi r26, lo8(%1)\n ldi r27, hi8(%1)\n .irp n, " ALL ", 1\n st X+, r\\n\n .endr\n"
        "clr r1\n st X+, r1\n in r0, __SP_L__\n st X+, r0\n in r0, __SP_H__\n st X+, r0\n"
        "lds r24, %0 + 28\n lds r25, %0 + 29\n"
        "in r0, __SREG__\n cli\n out __SP_H__, r25\n out __SP_L__, r24\n out __SREG__, r0\n"
        ".irp n, 29, 28, 17, 16, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2\n pop r\\n\n .endr\n ret"
        : : FIELD(before), FIELD(after));
}
static word mcu_mask(void) { return SREG & 0x80; }
#define MASK() __asm__ volatile("cli")
#define UNMASK(mask) (SREG |= (uint8_t)(mask))
#define SPIN(n) \
    __asm__ volatile("1: .rept 26\n nop\n .endr\n subi %A0, 1\n sbci %B0, 0\n sbci %C0, 0\n sbci %D0, 0\n brne 1b" : "+d"(n))
#ifdef RAMPZ
#define FLASH_BYTE(address) pgm_read_byte_far(address)
#else
#define FLASH_BYTE(address) pgm_read_byte((word)(address))
#endif
#define RESTART() __asm__("cli\n jmp 0") /* the watchdog would trap some Arduino bootloaders in a loop */

#else /* a host build, for fuzzing */

static void mcu_agent_yardstick(void) {}
static void mcu_agent_enter(word function) { (void)function; }
static word mcu_mask(void) { return 0; }
#define MASK() (void)0
#define UNMASK(mask) (void)(mask)
#define SPIN(n) (void)(n)
#define FLASH_BYTE(address) BYTE((word)(address))
#define RESTART() __builtin_trap()

#endif

NOINLINE void mcu_agent_reset(void) {
    RESTART();
    for (;;) __asm__ volatile("");
}

/* A loop that the host times to prove the counter. The top bit of `passes` masks interrupts, and 0 passes fault. */
NOINLINE static void mcu_agent_spin(uint32_t passes) {
    word mask = mcu_mask();
    if (passes >> 31) MASK();
    passes &= 0x7FFFFFFF;
    if (!passes) __builtin_trap();
    SPIN(passes);
    UNMASK(mask);
}

/* CRC-32 as in zlib, four bits at a time. */
NOINLINE static uint32_t mcu_crc_byte(uint32_t crc, uint8_t byte) {
    static const uint32_t mcu_agent_crc_table[16] = {
        0x00000000, 0x1DB71064, 0x3B6E20C8, 0x26D930AC, 0x76DC4190, 0x6B6B51F4, 0x4DB26158, 0x5005713C,
        0xEDB88320, 0xF00F9344, 0xD6D6A3E8, 0xCB61B38C, 0x9B64C2B0, 0x86D3D2D4, 0xA00AE278, 0xBDBDF21C,
    };
    crc = ~crc ^ byte;
    crc = crc >> 4 ^ mcu_agent_crc_table[crc & 15];
    return ~(crc >> 4 ^ mcu_agent_crc_table[crc & 15]);
}

/* These two read and write little-endian numbers at any alignment. */
NOINLINE static uint32_t mcu_get(const volatile uint8_t *bytes, uint8_t size) {
    uint32_t value = 0;
    while (size--) value = value << 8 | bytes[size];
    return value;
}

NOINLINE static void mcu_put(volatile uint8_t *bytes, uint32_t value) {
    for (uint8_t i = 0; i < 4; i++, value >>= 8) bytes[i] = (uint8_t)value;
}

NOINLINE static void mcu_copy(word to, word from, word size) {
    while (size--) BYTE(to++) = BYTE(from++);
}

/* The next three go by words where they can, since they may cover all of RAM for every row. */
#define WHOLE_WORDS(at, end) ((at) % sizeof(word) ? (at) : (end) - (end) % sizeof(word))

NOINLINE static void mcu_fill(word at, word end, word pattern) {
    for (; at < end; at++) {
        word last = WHOLE_WORDS(at, end);
        if (at < last) {
            do WORD(at) = pattern;
            while ((at += sizeof(word)) < last);
        }
        if (at < end) BYTE(at) = (uint8_t)pattern;
    }
}

/* The first address that does not hold the pattern, or `end`. */
NOINLINE static word mcu_scan(word at, word end, word pattern) {
    for (;; at++) {
        word last = WHOLE_WORDS(at, end);
        while (at < last && WORD(at) == pattern) at += sizeof(word);
        if (at == end || BYTE(at) != (uint8_t)pattern) return at;
    }
}

/* A checksum that any change of one byte alters, and that is 0 for zeros. On a 32-bit chip, the host also reads a
 * register with it, by undoing the checksum of that one word. */
NOINLINE static uint32_t mcu_sum(word at, word end) {
#ifdef __AVR__
    uint16_t crc = 0, sum = 0;
    for (; at < end; at++) {
        crc = _crc_ccitt_update(crc, BYTE(at));
        sum += crc;
    }
    return (uint32_t)sum << 16 | crc;
#else
#define MIX(value) (sum += (uint32_t)(value), sum += sum << 10, sum ^= sum >> 6) /* a round of Jenkins' one-at-a-time */
    uint32_t sum = 0;
    for (; at < end; at++) {
        for (word last = WHOLE_WORDS(at, end); at < last; at += sizeof(word)) MIX(WORD(at));
        if (at < end) MIX(BYTE(at));
    }
    return sum;
#endif
}

/* Call the job's function between two readings of the counter. */
NOINLINE static void mcu_call(void) {
    volatile uint8_t gap[64]; /* keeps the agent's other frames above the painted stack */
    uint32_t start;
    gap[0] = gap[63] = 0;
    JOB->before.interrupt_mask = mcu_mask();
    start = mcu_port_cycles();
    mcu_agent_enter(JOB->function);
    JOB->ticks = mcu_port_cycles() - start;
    JOB->after.interrupt_mask = mcu_mask();
    (void)gap[0];
}

/* Take any step but CALL. Returns 0 if the step has found a change. */
NOINLINE static uint8_t mcu_take_step(const volatile struct step *step, word kind) {
    word to = step->to, from = step->from, size = step->size, advance = step->stride * STATE.row;
    word end = to + size, paint = STATE.run * ((word)-1 / 255);
    if (kind == GATHER) {
        mcu_copy(to, from + advance, size);
    } else if (kind == SCATTER) {
        for (to += advance; size--; to++, from++) {
            if (BYTE(to) != STATE.run) return 0;
            JOB->total += BYTE(to) = BYTE(from);
        }
    } else if (kind == COMPARE) {
        for (; to < end; to += sizeof(word), from += sizeof(word)) {
            if (WORD(to) != WORD(from)) return 0;
        }
    } else if (kind == SUM_FLASH) {
        uint32_t crc = 0, address = from + ((uint32_t)step->stride << 16);
        for (; size--; address++) crc = mcu_crc_byte(crc, FLASH_BYTE(address));
        mcu_put((uint8_t *)to, crc);
    } else if (kind <= PAINT) {
        if (kind == SURVEY) to = mcu_scan(to, end, from);
        if (kind == SURVEY && to < STATE.detail) STATE.detail = (uint32_t)to;
        mcu_fill(to - (kind == SURVEY ? to % sizeof(word) : 0), end, kind == PAINT ? paint : from);
    } else if (kind == GUARD) {
        return mcu_scan(to + advance, end, paint) == end;
    } else {
        uint32_t sum = mcu_sum(from, from + size);
        if (kind == WATCH) return sum == mcu_get((uint8_t *)to, 4);
        mcu_put((uint8_t *)to, sum);
    }
    return 1;
}

/* Take steps until one fails. With `checking`, each that prepares is replaced by the one that checks on it. */
NOINLINE static uint8_t mcu_take_steps(word i, word end, uint8_t checking) {
    for (; i < end; i++) {
        word kind = JOB->steps[i].kind;
        if (kind == CALL) {
            mcu_call();
        } else if (!mcu_take_step(&JOB->steps[i], kind + (checking && kind >= FILL))) {
            STATE.status = STEP_FAILED;
            STATE.detail = (uint32_t)i;
            return 0;
        }
    }
    return 1;
}

/* Run the job. Stop early once the calls have taken `most_ticks`, so that slow rows never add up to a hang. */
NOINLINE static void mcu_run(uint16_t rows) {
    uint32_t left = JOB->most_ticks;
    STATE.status = OK;
    STATE.detail = 0xFFFFFFFF;
    STATE.row = 0;
    JOB->total = 0;
    mcu_take_steps(0, JOB->outer_steps, 0);
    while (STATE.row < rows) {
        if (!mcu_take_steps(JOB->outer_steps, JOB->all_steps, 0)) return;
        STATE.row++;
        if (JOB->ticks >= left) break;
        left -= JOB->ticks;
    }
    mcu_take_steps(0, JOB->outer_steps, 1);
}

/* Send a reply from the request's place: a header, the `size` bytes that already lie after that, and a CRC. */
NOINLINE static void mcu_reply(uint8_t status, size_t size) {
    size_t i, length, total = REPLY_BYTES + size + 4;
    uint32_t crc = 0;
    mcu_put(FRAME + 4, status | (uint32_t)STATE.run << 8 | (uint32_t)STATE.row << 16);
    mcu_put(FRAME + 8, STATE.detail);
    for (i = 0; i < total - 4; i++) crc = mcu_crc_byte(crc, FRAME[i]);
    mcu_put(FRAME + i, crc);

    mcu_port_write(0);
    for (i = 0; i <= total; i += length < 254) { /* COBS */
        for (length = 0; length < 254 && i + length < total && FRAME[i + length];) length++;
        mcu_port_write((uint8_t)(length + 1));
        for (size_t end = i + length; i < end; i++) mcu_port_write(FRAME[i]);
    }
    mcu_port_write(0);
}

/* Answer the request of `size` bytes in FRAME. */
NOINLINE static void mcu_serve(size_t size) {
    uint32_t sequence = mcu_get(FRAME, 4);
    uint8_t kind = FRAME[4], number = FRAME[5];
    if (kind == RESET) mcu_agent_reset();
    if (kind == HELLO) {
        uint8_t *about = FRAME + REPLY_BYTES;
        mcu_put(about, VERSION | sizeof(word) << 8 | (uint32_t)HAS_FPU << 15 | (uint32_t)FRAME_BYTES << 16);
        mcu_put(about + 4, (uint32_t)(word)JOB);
        mcu_put(about + 8, (uint32_t)MCU_AGENT_BUFFER_BYTES - FRAME_BYTES);
        mcu_put(about + 12, (uint32_t)(word)mcu_agent_yardstick);
        mcu_put(about + 16, (uint32_t)(word)mcu_agent_spin);
        STATE.connected = 1;
        STATE.sequence = sequence;
        mcu_reply(STATE.status, 20);
    } else if (STATE.status == FAULT || !STATE.connected) {
        mcu_reply(STATE.status == FAULT ? FAULT : NOT_CONNECTED, 0);
    } else if (kind == EXCHANGE && sequence - STATE.sequence - 1 < 0x80000000UL) { /* else an echo of an old one */
        STATE.sequence = sequence;
        mcu_copy(mcu_get(FRAME + 8, 4), (word)(FRAME + REQUEST_BYTES), size - REQUEST_BYTES - 4);
        if (number && number != STATE.run) { /* a run that is asked for again is not made again */
            STATE.run = number;
            mcu_run((uint16_t)mcu_get(FRAME + 6, 2));
        }
        size = mcu_get(FRAME + 16, 2);
        if (size > FRAME_BYTES - REPLY_BYTES - 4) size = 0;
        /* A copy, since what an interrupt changes on the way out would never match its CRC. */
        mcu_copy((word)(FRAME + REPLY_BYTES), mcu_get(FRAME + 12, 4), size);
        mcu_reply(STATE.status, size);
    }
}

void mcu_agent_run(void) {
    for (;;) {
        size_t size = 0;
        uint32_t crc = 0;
        uint8_t byte, left = 0, code = 0xFF, too_long = 0;
        /* Undo COBS: each code says that one byte fewer follows, and then a zero unless the code is 0xFF. */
        while ((byte = mcu_port_read()) != 0) {
            if (left == 0) {
                uint8_t implies_zero = code != 0xFF;
                code = byte;
                left = byte - 1;
                byte = 0;
                if (!implies_zero) continue;
            } else {
                left--;
            }
            if (size == FRAME_BYTES) {
                too_long = 1;
            } else {
                FRAME[size++] = byte;
                crc = mcu_crc_byte(crc, byte);
            }
        }
        if (!too_long && left == 0 && size >= REQUEST_BYTES + 4 && crc == CRC_OF_A_GOOD_FRAME) mcu_serve(size);
    }
}

void mcu_agent_fault(uint32_t pc) {
    STATE.status = FAULT;
    STATE.detail = pc;
    mcu_agent_run();
}
