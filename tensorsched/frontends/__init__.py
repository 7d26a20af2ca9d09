"""Front ends. Each only translates a program into a graph's operators."""
