# Whole programs, under devpool and under their own allocator.
