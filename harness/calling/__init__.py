"""Python values to and from registers, stack and buffers."""
