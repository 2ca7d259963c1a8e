// Exports a function under another name. A jump passes on any arguments, so it needs no signature.
#pragma once

#if defined __x86_64__
#define GPUSCAN_JUMP "endbr64; jmp "
#elif defined __aarch64__
#define GPUSCAN_JUMP "hint 34; b "  // `bti c`, in a form that every assembler knows
#else
#error "gpuscan builds CUDA on x86-64 and aarch64 only"
#endif

#define GPUSCAN_FORWARD(alias, target) \
  asm(".pushsection .text; .globl " #alias "; .type " #alias ", %function; " #alias ": " GPUSCAN_JUMP #target "; .popsection")
