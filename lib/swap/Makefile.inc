lib_libinternal_la_SOURCES += \
	lib/swap/board.c \
	lib/swap/board.h \
	lib/swap/choice.c \
	lib/swap/choice.h \
	lib/swap/enter.c \
	lib/swap/keeper.c \
	lib/swap/keeper.h \
	lib/swap/leave.c \
	lib/swap/swap.c \
	lib/swap/swap.h

# Lower layers reach this one only through callbacks, so a program that links the archive must ask
# for it.
with_swap = -Wl,-u,dp_swap_guard_with
