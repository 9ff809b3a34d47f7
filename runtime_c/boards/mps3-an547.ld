/* QEMU's mps3-an547, a Cortex-M55. Part of its DDR memory stands for flash. */
MEMORY
{
    VECTORS (r) : ORIGIN = 0x00000000, LENGTH = 1K
    FLASH (rx) : ORIGIN = 0x70000000, LENGTH = 256M
    RAM (rw) : ORIGIN = 0x60000000, LENGTH = 256M
}
board_fpga = 0x49302000;
INCLUDE sections.ld
