"""What a CPU kernel needs to know of the machine. It chooses its tiles itself, as it runs."""
