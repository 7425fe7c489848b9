"""What an image holds, and how to compile one."""
