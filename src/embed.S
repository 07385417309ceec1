/* Puts the bytes of FILE, and a zero after them, into the program under the name SYMBOL. */
    .section .rodata
    .global SYMBOL
    .balign 16
SYMBOL:
    .incbin FILE
    .byte 0
    .section .note.GNU-stack,"",%progbits
