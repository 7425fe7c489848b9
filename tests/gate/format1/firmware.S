/* In assembly, so that every compiler gives the image that baseline.json was saved from. */
#ifndef TURNS
#define TURNS 100
#endif
#ifndef LOW_TURNS
#define LOW_TURNS 0
#endif
#ifndef OFFSET
#define OFFSET 0
#endif
#ifndef STAMP
#define STAMP 0
#endif
    .syntax unified
    .thumb
    .text
    .global predict
    .type predict, %function
predict:                    /* predict(uint32_t x) is x / 16, after a delay that depends on x */
    ldr r3, .Lturns
    lsls r1, r0, #16
    lsrs r1, r1, #24
    cmp r1, #255            /* the top of each 65,536 is slow */
    bne 1f
    ldr r3, .Lslow
1:  cmp r1, #0
    beq 2f
    ldr r2, .Llow
    adds r3, r2
2:  cmp r1, #255
    bne 3f
    subs r3, r2
3:  subs r3, #1
    bpl 3b
    lsrs r0, #4
    ldr r1, .Loffset
    adds r0, r1
    bx lr
    .align 2
.Lturns:  .word TURNS
.Lslow:   .word 200
.Llow:    .word LOW_TURNS
.Loffset: .word OFFSET
    .word STAMP
    .size predict, . - predict
